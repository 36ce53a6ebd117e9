mod instances;
mod proofs;
