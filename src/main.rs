// The search makes many small allocations on all cores.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    superopt::cli::offer_command(std::env::current_exe().into_iter().map(Into::into).collect());
    superopt::cli::main(std::env::args_os()).into()
}
