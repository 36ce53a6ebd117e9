mod expressions;
mod faults;
mod results;
mod samples;
