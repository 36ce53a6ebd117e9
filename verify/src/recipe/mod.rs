//! Checks what a recipe decided after rewriting: where to cut, and how each kernel is spread over a GPU.

mod cuts;
mod form;
mod passes;
mod schedule;

pub(crate) use cuts::{check_cuts, digits};
pub(crate) use form::check_form;
pub(crate) use passes::{pass_obligations, passes};
pub(crate) use schedule::check_schedule;
