mod instances;
mod limits;
mod proofs;
mod regressions;
mod structure;
