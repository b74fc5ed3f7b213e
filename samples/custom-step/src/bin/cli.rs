//! The complete `paceline` CLI, with the `note` step.

fn main() -> std::process::ExitCode {
    paceline::main(paceline_custom_step::register)
}
