//! What the release wrote still opens, and what was written against it still works. See `tests/released`.

use crate::command::Home;
use crate::dims::check_at;
use serde_json::Value;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use superopt::{Graph, Optimized};
use superopt_graph::tensor_file;

#[path = "../released/caller.rs"]
mod caller;

pub fn released(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/released").join(name)
}

#[track_caller]
pub fn succeeds(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    print!("{}", String::from_utf8_lossy(&output.stdout));
}

/// A home with a copy of everything that was released.
pub fn home() -> Home {
    let home = Home::new();
    succeeds(Command::new("cp").arg("-r").arg(released(".")).arg(home.path("")));
    home
}

pub fn json(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn keeps_its_choices(name: &str, sizes: &[&[u64]]) {
    let (home, folder) = (home(), format!("folders/{name}"));
    let old = |file: &str| home.path(&format!("{folder}/{file}"));
    let read = Optimized::read(home.path(&folder)).unwrap();
    let graph = fs::read_to_string(old("input.graph.json")).unwrap();
    sizes.iter().for_each(|dims| check_at(&graph, dims, |inputs| read.emulate(inputs)));

    read.write(home.path("new")).unwrap();
    let (before, after) = (json(old("report.json")), json(home.path("new/report.json")));
    let same_code = read.cuda_source() == fs::read_to_string(old("kernel.cu")).unwrap();
    let generator = &json(old("certificate.json"))["generator"];
    assert_eq!(after["rebuilt"], serde_json::json!({"from": generator, "same_code": same_code, "lost": null}));
    let choices = |report: &Value| {
        let kernels = report["kernels"].as_array().unwrap().iter();
        Vec::from_iter(kernels.map(|kernel| ["fuses", "family", "sizes"].map(|key| kernel[key].clone())))
    };
    assert_eq!(choices(&after), choices(&before));
    for (key, value) in before.as_object().unwrap() {
        let is_of_the_build =
            ["generator", "files", "proof", "kernels", "instances", "workspace_bytes"].contains(&&**key);
        assert!(holds_all_of(&after[key], value, !is_of_the_build), "{key} was {value}, and is {}", after[key]);
    }

    let status = |is_proved: bool| if is_proved { 0 } else { 3 };
    let same_header = fs::read(old("kernel.h")).unwrap() == fs::read(home.path("new/kernel.h")).unwrap();
    let checked = home.run(&format!("check {folder}"));
    assert_eq!(checked.status, status(same_code && same_header), "{checked:?}");
    assert!(checked.out.contains("proved      data flow"), "{checked:?}");
    assert_eq!(home.run("check new").status, 0);
    assert_eq!(Optimized::read(home.path("new")).unwrap().report_json(), read.report_json());
    // The old folder is known as superopt's, and can be written over.
    read.write(home.path(&folder)).unwrap();
}

/// Whether `new` has every key of `old`, at any depth, and if `values` is set, the same values.
fn holds_all_of(new: &Value, old: &Value, values: bool) -> bool {
    match (new, old) {
        (Value::Object(new), Value::Object(old)) => {
            old.iter().all(|(key, old)| new.get(key).is_some_and(|new| holds_all_of(new, old, values)))
        }
        (Value::Array(new), Value::Array(old)) => {
            (!values || new.len() == old.len()) && new.iter().zip(old).all(|(new, old)| holds_all_of(new, old, values))
        }
        _ => !values || new == old,
    }
}

#[test]
fn a_plain_folder_keeps_its_choices() {
    keeps_its_choices("project", &[&[]]);
}

#[test]
fn a_folder_with_dims_and_in_place_keeps_its_choices() {
    keeps_its_choices("tally", &[&[1], &[2], &[3], &[4]]);
}

#[test]
fn a_folder_of_a_model_keeps_its_choices_and_weights() {
    keeps_its_choices("layer", &[&[]]);
    let read = Optimized::read(released("folders/layer")).unwrap();
    assert_eq!(read.graph().weight("w").unwrap().values(), [1.0, 2.0, 3.0, -4.0]);
}

#[test]
fn a_folder_of_operators_that_are_now_lowered_otherwise_keeps_its_choices() {
    keeps_its_choices("windows", &[&[]]);
}

#[test]
fn every_command_and_flag_works() {
    let home = home();
    for line in fs::read_to_string(released("commands.txt")).unwrap().lines().filter(|line| !line.starts_with('#')) {
        let (status, words) = line.split_once(' ').unwrap();
        let ended = home.run(words);
        // What the release left open may be proved by now.
        let status = if (status, ended.status) == ("3", 0) && words.starts_with("check") { "0" } else { status };
        // A flag that is no longer known gives status 2 too.
        assert!(ended.status.to_string() == status && !ended.err.contains("Usage:"), "{line}: {ended:?}");
    }

    let graph = superopt_graph::load(&released("tally.json")).unwrap().at(&[3]).unwrap();
    for file in ["reference.safetensors", "emulator.safetensors"] {
        let outputs = tensor_file::read(&home.path(file), graph.output_values()).unwrap();
        assert_eq!(Vec::from_iter(outputs[1].values().map(|value| value.to_f64())), [112.0, 115.0, 118.0, 121.0]);
    }
    let stored = Graph::load(released("folders/project/input.graph.json")).unwrap();
    assert_eq!(Graph::load(released("graph.json")).unwrap().to_json(), stored.to_json());

    // The replay knows every candidate of the recording.
    let plans = &json(released("recording.json"))["sweeps"][0]["plans"];
    let times = Vec::from_iter(plans.as_array().unwrap().iter().flat_map(|plan| plan["times"].as_array().unwrap()));
    let best = times.iter().filter_map(|time| time[1].as_f64()).reduce(f64::min).unwrap();
    let results = fs::read_to_string(home.path("replayed/results.csv")).unwrap();
    let [head, row] =
        [0, 1].map(|line| results.lines().nth(line).unwrap().split(',').map(|cell| cell.trim_matches('"')));
    let cells = std::collections::HashMap::<_, _>::from_iter(head.zip(row));
    let numbers = ["stale", "recorded", "recorded_best_us"].map(|column| cells[column].parse::<f64>().unwrap());
    assert_eq!(numbers, [0.0, times.len() as f64, best]);
}

#[test]
fn the_rust_caller_works() {
    caller::main(&released(""), &Home::new().path("")).unwrap();
}

#[test]
fn the_c_caller_works_with_the_released_header_and_with_todays() {
    let (home, toolkit) = (home(), crate::toolkit());
    home.succeeds("tally.json -o today --target sm_80");
    let tool = |program: &Path, words: &str| {
        let mut command = Command::new(program);
        command.args(words.split_whitespace()).current_dir(home.path(""));
        // The wheels keep their libraries in `lib`, where nothing looks.
        succeeds(command.env("LIBRARY_PATH", toolkit.join("lib")).env("CPATH", toolkit.join("include")));
    };
    tool(&toolkit.join("bin/nvcc"), "-c -arch=sm_80 today/kernel.cu");
    for header in ["folders/tally", "today"] {
        let libraries = "-lcudart_static -lstdc++ -ldl -lpthread -lrt";
        tool(Path::new("cc"), &format!("-std=c11 -Werror -I{header} caller.c kernel.o {libraries} -o caller"));
        tool(&home.path("caller"), "");
    }
}
