//! What the printer writes compiles. These need the nvcc that `make setup` fetches.

use crate::samples::build::*;
use crate::samples::*;
use std::path::Path;
use std::process::Command;
use superopt_codegen::cuda;
use superopt_ir::dtype::DType;
use superopt_ir::launch::Plan;
use superopt_ir::target::Arch;
use superopt_ir::thread::{Address, Space, Stmt, Ty};

/// Every width of load and store in every space, and every count of matrices.
fn transfers(arch: Arch) -> Plan {
    let mut b = Builder::new(vec![tensor("int", &[64], DType::U8)], tensor("*/ \\", &[64], DType::U8), 1, 32, 64);
    let peer = (arch == Arch::Sm90a).then(|| Address { space: Space::Peer(expr(0)), offset: expr(0) });
    let widths: [(Ty, &[u32]); 4] =
        [(Ty::Word, &[1, 2, 4, 8, 16]), (Ty::F32, &[4, 8, 16]), (Ty::I32, &[4, 8, 16]), (Ty::I64, &[8, 16])];
    for (ty, bytes) in widths.into_iter().flat_map(|(ty, all)| all.iter().map(move |bytes| (ty, *bytes))) {
        let array = b.array("float", ty, 4, None);
        b.push(Stmt::Load { into: at(array, 0), from: global(0, 0), bytes });
        for address in [shared(0), global(1, 0)].into_iter().chain(peer.clone()) {
            b.push(Stmt::Store { to: address.clone(), from: at(array, 0), bytes });
            b.push(Stmt::Load { into: at(array, 0), from: address, bytes });
        }
    }
    let words = b.array("words", Ty::Word, 4, Some(superopt_ir::thread::Expr::Word(1)));
    for (count, transposed) in [1, 2, 4].into_iter().flat_map(|count| [(count, false), (count, true)]) {
        b.push(Stmt::LoadMatrix { into: at(words, 0), row: expr(0), count, transposed });
        if arch == Arch::Sm90a {
            b.push(Stmt::StoreMatrix { row: expr(0), from: at(words, 0), count });
        }
    }
    b.finish(arch)
}

/// Plans that between them hold every statement and expression that the architecture has.
pub fn plans(arch: Arch) -> Vec<Plan> {
    let mut plans = vec![transfers(arch), reversal(2), mma_product(Product::RAGGED)];
    plans.push(mma_product(Product { dtype: DType::F16, right_transposed: true, ..Product::RAGGED }));
    plans.extend(expressions::TYPES.map(|ty| expressions::table(ty).0));
    if arch == Arch::Sm90a {
        plans.push(cluster_sums(3, 300));
        for (left, right_transposed) in [(Left::Shared, false), (Left::Transposed, true), (Left::Registers, true)] {
            plans.push(wgmma_product(Product { left, right_transposed, ..Product::RAGGED }, 4));
        }
    }
    plans.iter().for_each(|plan| plan.launches[0].kernel.check(arch).unwrap());
    plans
}

#[track_caller]
fn nvcc(folder: &Path, arguments: &str) {
    let toolkit = Path::new(env!("CARGO_MANIFEST_DIR")).join("../.deps/nvidia/cu13");
    let mut command = Command::new(toolkit.join("bin/nvcc"));
    // The wheels keep their libraries in `lib`, where nvcc does not look.
    command.current_dir(folder).env("LIBRARY_PATH", toolkit.join("lib")).args(arguments.split(' '));
    let output = command.output().expect("nvcc is missing: run `make setup`");
    assert!(output.status.success() && output.stderr.is_empty(), "{}", String::from_utf8_lossy(&output.stderr));
}

fn build_library(arch: Arch) {
    let mut plans = plans(arch);
    let launches = plans.iter().flat_map(|plan| plan.launches.clone()).collect();
    let plan = Plan { arch, launches, ..plans.swap_remove(2) };
    let folder = tempfile::tempdir().unwrap();
    let caller = "#include \"kernel.h\"\nint main(void) {\n  return g_1_all_ABI_VERSION != 1 || g_1_all_workspace_bytes(0) \
                  || g_1_all_launch(0, 0, 0, 0, 0) != cudaErrorInvalidValue;\n}\n";
    let (source, header) = (cuda::source(&plan, "1 all"), cuda::header(&plan, "1 all"));
    for (name, text) in [("kernel.cu", source.as_str()), ("kernel.h", &header), ("caller.c", caller)] {
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    let gencode = format!("-gencode=arch={},code={arch}", arch.name().replace("sm", "compute"));
    nvcc(folder.path(), &format!("-O3 -shared -Xcompiler -fPIC {gencode} kernel.cu -o libkernel.so"));
    nvcc(folder.path(), "caller.c -L. -lkernel -o caller");
    let status = Command::new(folder.path().join("caller")).env("LD_LIBRARY_PATH", folder.path()).status().unwrap();
    assert!(status.success(), "the launcher must refuse missing pointers");
}

#[test]
fn everything_builds_for_sm_80_and_is_called_from_c() {
    build_library(Arch::Sm80);
}

#[test]
fn everything_builds_for_sm_90a_and_is_called_from_c() {
    build_library(Arch::Sm90a);
}

#[test]
fn a_launcher_checks_run_time_sizes_and_in_place_pointers() {
    const CALLER: &str = r#"#include "kernel.h"
_Alignas(256) char memory[1024];
int refuses(int64_t n, void* cache, void* rows) {
  const void* inputs[] = {memory, rows, rows};
  void* outputs[] = {cache, rows};
  return g_launch(inputs, outputs, &n, memory, 0) == cudaErrorInvalidValue;
}
int main(void) {
  int64_t tuned = 4, padded = 5;
  char* rows = memory + 256;
  return !(refuses(10, memory, rows) && refuses(-1, memory, rows) && refuses(4, rows, rows) && refuses(1, memory, 0)
           && !refuses(0, memory, 0) && !refuses(9, memory, rows) && g_workspace_bytes(&tuned) == 0
           && g_workspace_bytes(&padded) > 0 && g_workspace_bytes(0) >= g_workspace_bytes(&padded));
}
"#;
    let (plan, folder) = (crate::wrap::small_dispatching_plan(), tempfile::tempdir().unwrap());
    let (source, header) = (cuda::source(&plan, "g"), cuda::header(&plan, "g"));
    for (name, text) in [("kernel.cu", source.as_str()), ("kernel.h", &header), ("caller.c", CALLER)] {
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    nvcc(folder.path(), "-gencode=arch=compute_90a,code=sm_90a kernel.cu caller.c -o caller");
    // With no device in sight, a call that passes the checks fails with another error.
    assert!(Command::new(folder.path().join("caller")).env("CUDA_VISIBLE_DEVICES", "").status().unwrap().success());
}
