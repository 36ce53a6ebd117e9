fn main() -> std::process::ExitCode {
    superopt::cli::offer_command(std::env::current_exe().into_iter().map(Into::into).collect());
    superopt::cli::main(std::env::args_os()).into()
}
