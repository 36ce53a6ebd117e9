mod instances;
mod proofs;
mod regressions;
