mod instances;
mod proofs;
mod regressions;
mod structure;
