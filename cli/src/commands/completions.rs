use crate::exit_code::EXIT_SUCCESS;
use crate::terminal;

#[derive(clap::Args)]
pub struct Args {
    shell: clap_complete::Shell,
}

pub fn print_completions(mut grammar: clap::Command, args: &Args) -> u8 {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut grammar, "paceline", &mut script);
    terminal::print_line(String::from_utf8_lossy(&script));
    EXIT_SUCCESS
}
