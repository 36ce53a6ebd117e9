//! Lets binaries and tests find libz3, and gives the root crate a fingerprint of the generator for its cache.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

const GENERATOR: [&str; 10] =
    ["ir", "graph", "rewrite", "verify", "codegen", "emulator", "runtime", "search", "lab", "."];
const RULES: &str = "rewrite/rules.txt";

fn main() {
    println!("cargo::rerun-if-env-changed=Z3_LIBRARY_PATH_OVERRIDE");
    // Beside the executable, else where it was at link time.
    println!("cargo::rustc-link-arg=-Wl,-rpath,$ORIGIN");
    if let Ok(folder) = std::env::var("Z3_LIBRARY_PATH_OVERRIDE") {
        println!("cargo::rustc-link-arg=-Wl,-rpath,{folder}");
    }
    if env!("CARGO_PKG_NAME") == "superopt" {
        let mut hasher = DefaultHasher::new();
        let sources = GENERATOR.map(|name| Path::new(name).join("src"));
        for folder in sources.into_iter().chain([RULES.into()]).filter(|folder| folder.exists()) {
            println!("cargo::rerun-if-changed={}", folder.display());
            hash_files(&folder, &mut hasher);
        }
        println!("cargo::rustc-env=SUPEROPT_FINGERPRINT={:016x}", hasher.finish());
    }
}

fn hash_files(path: &Path, hasher: &mut DefaultHasher) {
    std::fs::read(path).ok().hash(hasher);
    let mut entries: Vec<_> = path.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    entries.sort();
    entries.iter().for_each(|entry| hash_files(entry, hasher));
}
