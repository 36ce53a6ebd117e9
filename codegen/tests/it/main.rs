mod naive;
mod printer;
#[path = "../../../emulator/tests/it/samples/mod.rs"]
#[allow(dead_code, unused_imports)]
mod samples;
mod wrap;
