//! The command line, as a user meets it.

use crate::api::ROW_SUMS;
use serde_json::Value;
use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};
use superopt_graph::tensor_file;
use superopt_graph::testing::Case;
use tempfile::TempDir;

/// An empty folder with `g.json` in it, a cache of its own, and no GPU in sight.
pub struct Home(TempDir);

#[derive(Debug)]
pub struct Ended {
    pub status: i32,
    pub out: String,
    pub err: String,
}

impl Home {
    pub fn new() -> Home {
        let home = Home(tempfile::tempdir().unwrap());
        fs::write(home.path("g.json"), ROW_SUMS).unwrap();
        home
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn command(&self, words: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_superopt"));
        command.args(words.split_whitespace()).current_dir(&self.0).env("SUPEROPT_CACHE_DIR", self.path("cache"));
        command.env("CUDA_VISIBLE_DEVICES", "");
        command
    }

    pub fn run(&self, words: &str) -> Ended {
        let (output, text) = (self.command(words).output().unwrap(), |bytes| String::from_utf8(bytes).unwrap());
        Ended { status: output.status.code().unwrap(), out: text(output.stdout), err: text(output.stderr) }
    }

    #[track_caller]
    pub fn succeeds(&self, words: &str) -> String {
        let ended = self.run(words);
        assert_eq!(ended.status, 0, "{ended:?}");
        ended.out
    }

    #[track_caller]
    pub fn fails(&self, words: &str, status: i32, cause: &str) {
        let ended = self.run(words);
        assert!(ended.status == status && ended.out.is_empty() && ended.err.contains(cause), "{ended:?}");
    }

    fn report(&self, words: &str) -> Value {
        serde_json::from_str(&self.succeeds(&format!("{words} --json"))).unwrap()
    }

    fn listing(&self, folder: &str) -> Vec<String> {
        let entries = self.path(folder).read_dir().unwrap();
        let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }
}

#[test]
fn the_main_job_writes_a_folder_and_says_that_it_is_untimed() {
    let home = Home::new();
    let summary = home.succeeds("g.json");
    assert!(summary.contains("untimed (no usable GPU") && summary.ends_with("wrote out/row_sums\n"), "{summary}");
    assert!(fs::read_to_string(home.path("out/row_sums/kernel.h")).unwrap().contains("int row_sums_launch("));

    let report = home.report("g.json -o a/b --target sm_80 --budget 0 --seed 3");
    assert_eq!(report, serde_json::from_slice::<Value>(&fs::read(home.path("a/b/report.json")).unwrap()).unwrap());
    assert_eq!(
        (&report["target"], &report["tuned"], &report["time_us"]),
        (&"sm_80".into(), &false.into(), &Value::Null)
    );
    assert_eq!(report["outputs"], serde_json::json!([{"name": "total", "shape": [2], "dtype": "f32"}]));
    let search =
        ["seconds", "stop_reason", "variants", "families", "pruned", "timed"].map(|key| format!("/search/{key}"));
    let others = ["/version", "/name", "/dims", "/floor_us", "/kernels/0", "/workspace_bytes", "/proof/status"];
    for key in search.iter().map(String::as_str).chain(others) {
        assert!(report.pointer(key).is_some(), "{key}");
    }
}

#[test]
fn bad_input_gets_one_message_and_leaves_nothing() {
    let home = Home::new();
    fs::write(home.path("bad.json"), ROW_SUMS.replace("mul", "mull")).unwrap();
    home.fails("bad.json", 2, "bad.json: line 4: node \"y\"");
    home.fails("missing.json", 2, "cannot read missing.json");
    home.fails("g.json -o g.json/out", 2, "g.json is not a folder");
    home.fails("g.json -o /proc/superopt/out", 2, "no file can be made in /proc");
    home.fails("g.json --target sm_70", 2, "sm_80 or sm_90a");
    home.fails("g.json --budget -1", 2, "0 or more");
    home.fails("g.json --budget 1e999", 2, "seconds");
    home.fails("", 2, "Usage");
    home.fails("optimize g.json", 2, "give one GRAPH to optimize, or start with a command: run, check");
    home.fails("run g.json --inputs none --outputs y --on reference", 2, "none");
    assert_eq!(home.listing(""), ["bad.json", "g.json"]);
}

#[test]
fn a_folder_is_rewritten_but_never_over_the_users_files() {
    let home = Home::new();
    home.succeeds("g.json -o out");
    fs::write(home.path("out/notes.txt"), "mine").unwrap();
    let before = home.listing("out");
    home.succeeds("g.json -o out --target sm_80");
    assert!(fs::read_to_string(home.path("out/kernel.cu")).unwrap().contains("for sm_80"));
    assert_eq!(home.listing("out"), before);

    for name in ["out/kernel.cu", "kernel.h", "theirs/report.json"] {
        let path = home.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, "mine").unwrap();
        home.fails(&format!("g.json -o {}", path.parent().unwrap().display()), 2, "not as superopt wrote it");
        assert_eq!(fs::read_to_string(path).unwrap(), "mine");
    }
}

#[test]
fn run_computes_the_outputs() {
    let (home, case) = (Home::new(), Case::sampled(superopt_graph::parse(ROW_SUMS.as_bytes(), "").unwrap(), 1));
    tensor_file::write(&home.path("x"), case.graph.input_values(), &case.inputs).unwrap();
    for engine in ["reference", "emulator"] {
        home.succeeds(&format!("run g.json --inputs x --outputs {engine} --on {engine}"));
        case.check(&tensor_file::read(&home.path(engine), case.graph.output_values()).unwrap()).unwrap();
    }
    home.fails("run g.json --inputs x --outputs y --on gpu", 1, "no usable GPU");
}

#[test]
fn the_cache_serves_the_same_search_only() {
    let home = Home::new();
    let cached = |words: &str| home.report(words)["cached"].as_bool().unwrap();
    assert!(!cached("g.json --no-cache") && !home.path("cache").exists());
    assert!(!cached("g.json") && cached("g.json") && !cached("g.json --no-cache"));
    assert!(!cached("g.json --target sm_80") && !cached("g.json --numerics strict") && !cached("g.json --seed 1"));
    fs::write(home.path("g.json"), ROW_SUMS.replace("2]}, {", "3]}, {")).unwrap();
    assert!(!cached("g.json"));
}

#[test]
fn a_damaged_or_foreign_entry_is_ignored() {
    let home = Home::new();
    home.succeeds("g.json --target sm_80");
    let entry = |name: &String| home.path("cache").join(name);
    let foreign = fs::read(entry(&home.listing("cache")[0])).unwrap();
    fs::remove_dir_all(home.path("cache")).unwrap();
    home.succeeds("g.json");
    let path = entry(&home.listing("cache")[0]);
    let whole = fs::read(&path).unwrap();
    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 1;
    for bytes in [&whole[..whole.len() / 2], &flipped, &foreign, b""] {
        fs::write(&path, bytes).unwrap();
        let report = home.report("g.json");
        assert_eq!((&report["cached"], &report["target"]), (&false.into(), &"sm_90a".into()));
    }
    assert_eq!(home.report("g.json")["cached"], true);
}

#[test]
fn the_cache_drops_what_was_used_least_recently_and_only_its_own() {
    let home = Home::new();
    let set_age = |name: &str, hours: u64| {
        let time = SystemTime::now() - Duration::from_secs(3600 * hours);
        fs::File::open(home.path("cache").join(name)).unwrap().set_modified(time).unwrap();
    };
    let limited = |words: &str, limit: &str| {
        let ended = home.command(words).env("SUPEROPT_CACHE_BYTES", limit).output().unwrap();
        assert!(ended.status.success(), "{ended:?}");
        String::from_utf8(ended.stderr).unwrap()
    };
    let mut entries = Vec::new();
    for seed in 0..3 {
        home.succeeds(&format!("g.json --seed {seed}"));
        entries.push(home.listing("cache").into_iter().find(|name| !entries.contains(name)).unwrap());
        set_age(&entries[seed], 5 - seed as u64);
    }
    let entry = fs::read(home.path("cache").join(&entries[0])).unwrap();
    let [digest, older, newer] = ["a", "b", "c"].map(|digit| digit.repeat(64));
    let (large, theirs) = (vec![0; 100 * entry.len()], [&digest, "copy", ".tmpmine", "notes.json"]);
    let files = [&large, &entry, &large, &large].into_iter().zip(theirs).map(|(bytes, name)| (name, bytes, 9));
    for (name, bytes, age) in files.chain([(&*older, &entry, 8), (".tmpKILLED", &entry, 7), (&newer, &entry, 1)]) {
        fs::write(home.path("cache").join(name), bytes).unwrap();
        set_age(name, age);
    }
    let kept = |name: &str| home.path("cache").join(name).exists();

    // Of seven files of one size, four are left. Using the oldest entry saves it.
    assert_eq!(home.report("g.json --seed 0")["cached"], true);
    limited("g.json --seed 3", &(5 * entry.len()).to_string());
    let own = [&*older, ".tmpKILLED", &entries[1], &entries[2], &newer, &entries[0]];
    assert_eq!(own.map(kept), [false, false, false, true, true, true]);
    assert_eq!(home.report("g.json --seed 3")["cached"], true);

    assert!(limited("g.json --seed 4", "1 byte").contains("must be a whole number") && kept(&entries[2]));
    limited("g.json --seed 5", "0");
    assert!(theirs.into_iter().all(kept) && home.listing("cache").len() == 4);
}

#[test]
fn concurrent_runs_share_a_cache_and_a_folder() {
    let home = Home::new();
    let start = |_| home.command("g.json -o out").stdout(Stdio::null()).spawn().unwrap();
    for mut child in (0..4).map(start).collect::<Vec<_>>() {
        assert!(child.wait().unwrap().success());
    }
    assert_eq!(home.report("g.json -o out")["cached"], true);
    assert_eq!(home.listing(""), ["cache", "g.json", "out"]);
}

#[test]
fn doctor_says_what_is_missing_and_how_to_get_it() {
    let home = Home::new();
    let found = home.succeeds("doctor");
    assert!(found.contains("libnvrtc.so") && found.contains("no usable GPU"), "{found}");
    let output = home.command("doctor").env("SUPEROPT_NVRTC", "/nowhere").output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("SUPEROPT_NVRTC names /nowhere"));
}

#[test]
fn the_winner_can_be_printed_as_terms_and_as_tiles() {
    let home = Home::new();
    assert!(home.succeeds("g.json --print terms").contains(" = sum("));
    let tiles = home.succeeds("g.json --print tiles");
    assert!(tiles.starts_with("kernel 1: ") && tiles.contains("sum += ") && !tiles.contains("wrote"), "{tiles}");
    assert!(fs::read_to_string(home.path("out/row_sums/report.html")).unwrap().contains("sum += "));
    home.fails("g.json --print tiles --json", 2, "cannot be used with");
}
