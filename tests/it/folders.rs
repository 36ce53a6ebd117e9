//! An output folder that a kill, an edit or a later build meets.

use crate::command::Home;
use crate::released::{home, json, released, succeeds};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use std::collections::BTreeMap;
use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;
use superopt::{ErrorKind, Graph, Optimized, Options};

type Files = BTreeMap<String, Vec<u8>>;

/// What a reader can open, if the folder is there.
fn readable(folder: &Path) -> Option<Files> {
    let entries = folder.read_dir().ok()?.map(Result::unwrap);
    Some(
        entries
            .filter_map(|entry| Some((entry.file_name().into_string().ok()?, fs::read(entry.path()).ok()?)))
            .collect(),
    )
}

/// Kills `superopt JOB -o at/out` at each step in turn. `old` is what the folder holds before.
fn kill_at_every_step(job: &str, old: Option<&str>) {
    let home = home();
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/it/kill_at.c");
    succeeds(Command::new("cc").args(["-shared", "-fPIC", "-o"]).arg(home.path("kill.so")).arg(source).arg("-ldl"));
    // From the cache, every run writes the same bytes.
    (0..2).for_each(|_| drop(home.succeeds(&format!("{job} -o new"))));
    let next = Optimized::read(released("folders/tally")).unwrap();
    next.write(home.path("next")).unwrap();
    let mine = Files::from_iter(old.map(|_| ("notes.txt".into(), b"mine".into())));
    let with_mine = |folder: &str| Some(readable(&home.path(folder))?.into_iter().chain(mine.clone()).collect());
    let states: [Option<Files>; 2] = [old.and_then(with_mine), with_mine("new")];

    let (out, mut seen) = (home.path("at/out"), Vec::new());
    for step in 1.. {
        fs::remove_dir_all(home.path("at")).ok();
        if let Some(files) = &states[0] {
            fs::create_dir_all(out.join("mine")).unwrap();
            files.iter().for_each(|(name, bytes)| fs::write(out.join(name), bytes).unwrap());
        }
        let mut command = home.command(&format!("{job} -o at/out"));
        command.env("LD_PRELOAD", home.path("kill.so")).env("KILL_AT", step.to_string());
        let ended = command.output().unwrap();
        let state = states.iter().position(|state| *state == readable(&out));
        seen.push(state.unwrap_or_else(|| panic!("a kill at step {step} leaves a mixed folder")));

        next.write(&out).unwrap();
        assert!(readable(&out) == with_mine("next"), "step {step}");
        let entries = Vec::from_iter(out.read_dir().unwrap().map(Result::unwrap));
        let others =
            entries.iter().filter(|entry| !entry.file_type().unwrap().is_file()).map(|entry| entry.file_name());
        assert_eq!(Vec::from_iter(others), Vec::from_iter(old.map(|_| "mine")), "step {step}");
        assert_eq!(home.path("at").read_dir().unwrap().count(), 1, "step {step}");
        if ended.status.success() {
            break;
        }
        assert_eq!(ended.status.signal(), Some(9), "{ended:?}");
    }
    // There is a step for each file at least, and one step alone turns the old into the new.
    assert!(seen.is_sorted() && seen[7] == 0 && seen[seen.len() - 2] == 1, "{seen:?}");
}

#[test]
fn a_killed_first_write_leaves_the_whole_folder_or_none() {
    kill_at_every_step("g.json", None);
}

#[test]
fn a_killed_rewrite_that_drops_a_file_leaves_the_old_folder_or_the_new() {
    kill_at_every_step("g.json", Some("folders/layer"));
}

#[test]
fn a_killed_rewrite_that_adds_a_file_leaves_the_old_folder_or_the_new() {
    kill_at_every_step("layer.onnx --dim batch=2", Some("folders/tally"));
}

#[test]
fn a_reader_never_meets_half_a_rewrite() {
    let home = Home::new();
    let search = |graph: Graph| superopt::optimize(&graph, &Options::new().tune(false).cache(false)).unwrap();
    let layer = Graph::load_with_dims(released("layer.onnx"), &[("batch", 2)]);
    let both = [Graph::load(home.path("g.json")), layer].map(|graph| search(graph.unwrap()));
    both[0].write(home.path("out")).unwrap();
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| (0..30).for_each(|turn| both[turn % 2].write(home.path("out")).unwrap()));
        while !writer.is_finished() {
            Optimized::read(home.path("out")).unwrap();
        }
    });
}

fn digest(path: &Path) -> Value {
    format!("{:x}", Sha256::digest(fs::read(path).unwrap())).into()
}

fn edit(path: &Path, change: impl FnOnce(&mut Value)) {
    let mut value = json(path);
    change(&mut value);
    fs::write(path, value.to_string()).unwrap();
}

fn replace(path: &Path, old: &str, new: &str) {
    let text = fs::read_to_string(path).unwrap();
    assert!(text.contains(old));
    fs::write(path, text.replacen(old, new, 1)).unwrap();
}

/// Makes the checksums fit the files, as if they had been written so.
fn sum_again(folder: &Path) {
    edit(&folder.join("certificate.json"), |own| own["kernel_sha256"] = digest(&folder.join("kernel.cu")));
    edit(&folder.join("report.json"), |own| {
        own["files"].as_object_mut().unwrap().iter_mut().for_each(|(name, sum)| *sum = digest(&folder.join(name)))
    });
}

#[test]
fn a_changed_file_is_named_in_a_folder_of_any_age() {
    let home = home();
    home.succeeds("layer.onnx --dim batch=2 -o today");
    for folder in ["today", "folders/layer"] {
        for name in ["weights.safetensors", "input.graph.json", "plan.bin", "certificate.json", "kernel.cu", "kernel.h"]
        {
            let path = home.path(&format!("{folder}/{name}"));
            let whole = fs::read(&path).unwrap();
            fs::write(&path, [&whole[..whole.len() - 1], b" "].concat()).unwrap();
            home.fails(&format!("check {folder}"), 1, name);
            match Optimized::read(home.path(folder)) {
                Ok(_) => assert!(name.starts_with("kernel."), "{name} is read"),
                Err(error) => {
                    assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains(name), "{error}")
                }
            }
            fs::write(&path, whole).unwrap();
        }
        replace(&home.path(&format!("{folder}/input.graph.json")), "relu", "tanh");
        sum_again(&home.path(folder));
        home.fails(&format!("check {folder}"), 1, "input.graph.json is not the certificate's graph");
        assert!(
            Optimized::read(home.path(folder)).unwrap_err().to_string().contains("input.graph.json: it is not the")
        );

        replace(&home.path(&format!("{folder}/input.graph.json")), "tanh", "relu");
        fs::remove_file(home.path(&format!("{folder}/report.json"))).unwrap();
        let checked = home.run(&format!("check {folder}"));
        assert!(checked.status == 3 && checked.out.contains("weights.safetensors has none"), "{checked:?}");
    }
}

/// Writes `old`, makes it look tuned and written by another build, and gives its report.
fn aged(home: &Home, job: &str) -> Value {
    home.succeeds(&format!("{job} -o old"));
    fs::write(home.path("old/plan.bin"), "superopt sealed 1 0.0.1 0\n").unwrap();
    edit(&home.path("old/certificate.json"), |own| own["generator"] = "superopt 0.0.1 0".into());
    edit(&home.path("old/report.json"), |own| {
        let instances = own["instances"].as_array_mut().unwrap();
        instances.iter_mut().for_each(|one| one["time_us"] = one["sizes"][0][1].as_f64().into());
        let (small, overflowed) =
            (json!({"whole": 1e-7, "worst_row": 2e-7}), json!({"whole": null, "worst_row": null}));
        own["accuracy"] =
            json!([{"inputs": "scaled_up", "output": "y", "error": small, "op_by_op": overflowed, "allowed": null}]);
        for figures in own["kernels"].as_array_mut().unwrap().iter_mut().filter_map(|one| one.get_mut("figures")) {
            if let Some(floor_us) = figures["floor_us"].as_f64() {
                (figures["time_us"], figures["share_of_floor"]) = (4.0.into(), (floor_us / 4.0).into());
            }
        }
        own["search"]["attempts"] = json!([{"candidate": "a", "predicted_us": 5.0, "us": 4.0}]);
        (own["tuned"], own["gpu"], own["untimed"], own["time_us"]) =
            (true.into(), "H100".into(), Value::Null, 4.0.into());
    });
    sum_again(&home.path("old"));
    json(home.path("old/report.json"))
}

fn read_report(home: &Home) -> (Optimized, Value) {
    let read = Optimized::read(home.path("old")).unwrap();
    let report = serde_json::from_str(&read.report_json()).unwrap();
    (read, report)
}

#[test]
fn measurements_are_kept_while_the_code_is_the_same() {
    for job in ["layer.onnx --dim batch=2", "tally.json"] {
        let home = home();
        let before = aged(&home, job);
        assert_eq!(home.run("check old").status, 0);
        let (read, after) = read_report(&home);
        for key in ["tuned", "gpu", "time_us", "accuracy", "instances", "kernels", "search"] {
            assert_eq!(after[key], before[key], "{key}");
        }
        assert!(read.to_string().ends_with("folder: rebuilt from that of superopt 0.0.1 0"), "{read}");

        replace(&home.path("old/kernel.cu"), "__global__", "__global__ /* as that build printed it */");
        sum_again(&home.path("old"));
        let checked = home.run("check old");
        assert!(checked.status == 3 && checked.out.contains("not proved  files: from line"), "{checked:?}");
        let (changed, after) = read_report(&home);
        assert_eq!((changed.time_us(), changed.kernels(), &after["accuracy"]), (None, read.kernels(), &json!([])));
        assert!(after["instances"].as_array().unwrap().iter().all(|one| one["time_us"].is_null()));
        assert!(
            changed.to_string().contains("lost:   the measured errors and times (4.00 us on the H100)"),
            "{changed}"
        );
    }
}

#[test]
fn choices_that_this_build_refuses_are_never_run_and_their_loss_is_told() {
    let changes: [(&str, Value); 3] =
        [("/recipes/0/cuts", json!([])), ("/recipes/0", json!({"of": "another shape"})), ("/target", json!("sm_90a"))];
    for (pointer, value) in changes {
        let home = home();
        aged(&home, "layer.onnx --dim batch=2 --no-tune");
        home.succeeds("layer.onnx --dim batch=2 --no-tune -o today");
        fs::remove_file(home.path("today/plan.bin")).unwrap();
        edit(&home.path("today/report.json"), |own| drop(own["files"].as_object_mut().unwrap().remove("plan.bin")));
        for folder in ["old", "today"].map(|name| home.path(name)) {
            edit(&folder.join("certificate.json"), |own| *own.pointer_mut(pointer).unwrap() = value.clone());
            sum_again(&folder);
        }
        let checked = home.run("check old");
        assert!(checked.status == 3 && checked.out.contains("written by \"superopt 0.0.1 0\""), "{checked:?}");
        let (read, report) = read_report(&home);
        assert!(report["rebuilt"]["lost"].as_str().unwrap().starts_with("the tuned choices"), "{report}");
        crate::dims::check_at(&read.graph().to_json(), &[], |inputs| read.emulate(inputs));

        // Age is no excuse for this build's own certificate.
        assert_eq!(home.run("check today").status, 1);
        assert_eq!(Optimized::read(home.path("today")).unwrap_err().kind(), ErrorKind::Refuted);
    }
}

#[test]
fn a_rebuilt_call_still_waits_first() {
    let (home, options) = (Home::new(), Options::new().tune(false).cache(false).wait_first(true));
    let written = superopt::optimize(&Graph::load(released("graph.json")).unwrap(), &options).unwrap();
    written.write(home.path("old")).unwrap();
    fs::remove_file(home.path("old/plan.bin")).unwrap();
    assert!(read_report(&home).0.cuda_source() == written.cuda_source());
}
