//! Internal to superopt: proofs and refutations.
