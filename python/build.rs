//! Links against the Z3 that pip installed for the build, where there is one.

use std::process::Command;

const FIND_Z3: &str = "import importlib.util as u; print(u.find_spec('z3').submodule_search_locations[0], end='')";

fn main() {
    println!("cargo::rerun-if-env-changed=PYO3_PYTHON");
    // pip's isolated builds each have their packages in another folder.
    println!("cargo::rerun-if-env-changed=PYTHONPATH");
    let python = std::env::var_os("PYO3_PYTHON").unwrap_or("python3".into());
    if let Some(found) = Command::new(python).args(["-c", FIND_Z3]).output().ok().filter(|run| run.status.success()) {
        println!("cargo::rustc-link-search=native={}/lib", String::from_utf8_lossy(&found.stdout));
    }
}
