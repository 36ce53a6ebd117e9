mod instances;
mod structure;
mod proofs;
mod regressions;
