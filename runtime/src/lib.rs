//! Internal to superopt: NVRTC, launches and timing.
