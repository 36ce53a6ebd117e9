//! A tensor-program superoptimizer.
