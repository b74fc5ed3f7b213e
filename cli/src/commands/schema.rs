use crate::context::CommandContext;
use crate::exit_code::EXIT_SUCCESS;
use crate::terminal;

pub fn print_schema(context: &CommandContext) -> u8 {
    terminal::print_json(&context.engine.get_kinds().build_schema());
    EXIT_SUCCESS
}
