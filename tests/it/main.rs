mod api;
mod command;
mod dims;
mod folders;
mod frozen;
mod gpu;
mod kernels;
mod machine_code;
mod onnx;
mod proofs;
mod released;
#[path = "../../emulator/tests/it/samples/mod.rs"]
#[allow(dead_code, unused_imports)]
mod samples;
mod study;

/// Where `make setup` puts CUDA.
fn toolkit() -> std::path::PathBuf {
    concat!(env!("CARGO_MANIFEST_DIR"), "/.deps/nvidia/cu13").into()
}
