mod bounded;
mod instances;
mod limits;
mod proofs;
mod regressions;
mod structure;
mod workspace;
