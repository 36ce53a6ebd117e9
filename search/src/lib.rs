//! Internal to superopt: families, pruning, the cost model and tuning.
