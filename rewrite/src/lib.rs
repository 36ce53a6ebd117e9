//! Internal to superopt: saturation and extraction.
