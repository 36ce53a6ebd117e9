//! Cards and drivers that cannot do everything, played by `driver.c`.

use crate::command::Home;
use serde_json::Value;
use std::process::Command;

const SMALL_SHARED: u64 = 99 << 10;

/// Its best `sm_80` kernel has more shared memory than a small card.
const PRODUCT: &str = r#"{
    "inputs": [{"name": "a", "shape": [4096, 4096], "dtype": "f16"}, {"name": "b", "shape": [4096, 4096], "dtype": "f16"}],
    "nodes": [{"name": "y", "op": "linear", "inputs": ["a", "b"]}],
    "outputs": ["y"]
}"#;

struct Machine(Home);

impl Machine {
    fn new(cuda: u32, (major, minor): (u32, u32), shared: u64) -> Machine {
        let home = Home::new();
        let defines = format!("-DVERSION={cuda} -DMAJOR={major} -DMINOR={minor} -DSHARED={shared}");
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/it/gpu/driver.c")]);
        assert!(cc.args(defines.split(' ')).arg("-o").arg(home.path("libcuda.so")).status().unwrap().success());
        Machine(home)
    }

    /// What the command prints, which must succeed.
    fn says(&self, words: &str) -> String {
        let others = std::env::var("LD_LIBRARY_PATH").unwrap_or_default();
        let mut command = self.0.command(words);
        command.env("LD_LIBRARY_PATH", format!("{}:{others}", self.0.path("").display()));
        command.env("SUPEROPT_NVRTC", crate::toolkit().join("lib"));
        let output = command.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    fn report(&self, words: &str) -> Value {
        serde_json::from_str(&self.says(&format!("{words} --json"))).unwrap()
    }
}

#[test]
fn a_cuda_12_driver_gets_no_cuda_13_code() {
    let machine = Machine::new(12080, (9, 0), 227 << 10);
    let doctor = machine.says("doctor");
    assert!(doctor.contains("nvidia-cuda-nvrtc-cu12") && doctor.contains("cannot time them"), "{doctor}");
    let summary = machine.says("g.json");
    assert!(summary.contains("untimed (no usable NVRTC") && summary.contains("CUDA 12.8"), "{summary}");
}

#[test]
fn a_search_without_a_second_context_goes_on_untuned_and_is_not_cached() {
    let machine = Machine::new(13000, (9, 0), 227 << 10);
    for report in [machine.report("g.json"), machine.report("g.json")] {
        let reason = report["untimed"].as_str().unwrap();
        assert!(reason.contains("context of its own") && reason.contains("DEVICE_UNAVAILABLE"), "{reason}");
        assert_eq!((&report["cached"], &report["proof"]["status"]), (&false.into(), &"proved".into()));
        assert_eq!(report["search"]["faults"], Value::Array(Vec::new()));
        assert_ne!(report["kernels"][0]["family"], "plain");
        assert!(report["kernels"][0]["figures"]["registers"].as_u64().unwrap() > 0);
    }
    let certificate = std::fs::read_to_string(machine.0.path("out/row_sums/certificate.json")).unwrap();
    assert!(certificate.contains("\"max_cluster\":8"), "a card that cannot be asked has portable clusters");
}

#[test]
fn kernels_fit_a_small_card_that_is_present_or_asked_for_and_the_header_says_when_they_do_not() {
    let machine = Machine::new(13000, (8, 9), SMALL_SHARED);
    let home = &machine.0;
    std::fs::write(home.path("p.json"), PRODUCT).unwrap();
    machine.says("p.json --no-tune -o present");
    home.succeeds("p.json --target sm_86 -o asked");
    home.succeeds("p.json --target sm_80 -o large");
    for (folder, fits) in [("present", true), ("asked", true), ("large", false)] {
        let read = |name| std::fs::read_to_string(home.path(folder).join(name)).unwrap();
        let report: Value = serde_json::from_str(&read("report.json")).unwrap();
        let shared = report["kernels"][0]["launch"]["shared_bytes"].as_u64().unwrap();
        assert_eq!((shared <= SMALL_SHARED, !read("kernel.h").contains("shared memory")), (fits, fits), "{folder}");
    }
}
