mod emulator;
mod expressions;
mod faults;
mod naive;
mod printer;
mod samples;
mod wrap;
