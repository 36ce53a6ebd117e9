//! True rules are proved, false ones refuted, and no text makes the parser panic.

use superopt_ir::rule::{Rule, parse_rules};
use superopt_verify::{Answer, is_vacuous, prove_rule, rule_obligations};

const BUILTIN: &str = include_str!("../../../rewrite/rules.txt");

pub fn builtin() -> Vec<Rule> {
    parse_rules(BUILTIN, &[]).unwrap()
}

fn rule(equation: &str) -> Rule {
    parse_rules(&format!("stable mine: {equation}"), &[]).unwrap().remove(0)
}

fn z3_proves(rule: &Rule) -> bool {
    rule_obligations(rule).iter().all(|obligation| obligation.prove() == Answer::Proved)
}

#[test]
fn the_builtin_rules_are_proved() {
    for rule in builtin() {
        assert_eq!(prove_rule(&rule), Answer::Proved, "{rule}");
    }
}

#[test]
fn other_true_rules_are_proved() {
    for equation in [
        "a / 10 => 0.1 * a",
        "sum(i, -a) => -sum(i, a)",
        "sum(i, a / c) => sum(i, a) / c if free(c, i)",
        "sum(i, sum(j, a * b)) => sum(i, a) * sum(j, b) if free(a, j), free(b, i)",
        "sum(i, sum(j, sum(k, a))) => sum(k, sum(j, sum(i, a)))",
        "max(i, max(j, a)) => max(j, max(i, a))",
        "max(i, exp(a)) => exp(max(i, a))",
        "prod(i, exp(a)) => exp(sum(i, a))",
        "prod(i, a * b) => prod(i, a) * prod(i, b)",
        "maximum(a * c, 0) => maximum(a, 0) * c if positive(c)",
        "tanh(a) => 2 / (1 + exp(-2 * a)) - 1",
        "sin(a) * sin(a) + cos(a) * cos(a) => 1",
        "erf(-a) => -erf(a)",
        "sqrt(a * a) => abs(a)",
        "pow(a, 2) => a * a",
        "pow(a, b) => exp(b * log(a)) if positive(a)",
        "log1p(exp(a)) => a + log1p(exp(-a))",
    ] {
        assert_eq!(prove_rule(&rule(equation)), Answer::Proved, "{equation}");
    }
}

#[test]
fn false_rules_are_refuted_and_z3_alone_would_not_prove_them() {
    for equation in [
        "a - b => b - a",
        "a * 1.000001 => a",
        "sum(i, a * c) => sum(i, a) * c",
        "sum(i, a * b) => sum(i, a) * sum(i, b)",
        "sum(i, a + c) => sum(i, a) + c if free(c, i)",
        "sum(i, a) => a",
        "max(i, a * c) => max(i, a) * c if free(c, i)",
        "max(i, a + b) => max(i, a) + max(i, b)",
        "max(i, min(j, a)) => min(j, max(i, a))",
        "sum(i, max(j, a)) => max(j, sum(i, a))",
        "exp(a + b) => exp(a) + exp(b)",
        "sqrt(a * a) => a",
        "log(a * b) => log(a) + log(b)",
        "a * 1 => a * a / a",
        "pow(a, b) => exp(b * log(a))",
        "maximum(a, -1000000) => a",
        "cos(-a) => -cos(a)",
    ] {
        assert!(matches!(prove_rule(&rule(equation)), Answer::Refuted(_)), "{equation}");
        assert!(!z3_proves(&rule(equation)), "{equation}");
    }
}

#[test]
fn a_counterexample_gives_values_and_both_sides() {
    let Answer::Refuted(values) = prove_rule(&rule("sqrt(a * a) => a")) else { panic!() };
    assert_eq!(values, "with a = -1, the left side is 1 and the right side is -1");
}

#[test]
fn a_number_is_the_decimal_that_is_written() {
    for equation in [
        "a * 1.00000000000000001 => a",
        "a + 9007199254740993 => a + 9007199254740992",
        "a * 1e-999 => 0",
        "a * -0.10000000000000001 => a / -10",
    ] {
        assert!(matches!(prove_rule(&rule(equation)), Answer::Refuted(_)), "{equation}");
    }
    for equation in [
        "sum(i, a * 0.70710678118654752440) => sum(i, a) * 7.071067811865475244e-1",
        "a * 001.5000 + 0e99999999999999999999 => 15E-1 * a",
        "a * -3.14159265358979323846 => -(a * 3.14159265358979323846)",
    ] {
        assert_eq!(prove_rule(&rule(equation)), Answer::Proved, "{equation}");
    }
    for equation in [
        "sum(i, a * 1.00000000000000001) => sum(i, a)",
        // True as written, but the search would build 9007199254740992 + 1.
        "a + 9007199254740994 => a + 9007199254740993 + 1",
        "a * 1e-99999999999 => 0",
    ] {
        assert_eq!(prove_rule(&rule(equation)), Answer::Unknown, "{equation}");
    }
}

#[test]
fn a_rule_whose_left_side_is_never_defined_is_vacuous() {
    for equation in ["a / (a - a) => 5", "log(-a) => a if nonnegative(a)", "sum(i, sqrt(-exp(a))) => 1"] {
        assert!(is_vacuous(&rule(equation)), "{equation}");
    }
    for equation in ["sqrt(-a) => 0 if nonnegative(a)", "a / (1.00000000000000001 - 1) => a * 1e17"] {
        assert!(!is_vacuous(&rule(equation)), "{equation}");
    }
    assert!(!builtin().iter().any(is_vacuous));
}

#[test]
fn a_true_rule_beyond_the_encoding_is_undecided() {
    assert_eq!(prove_rule(&rule("sin(a + b) => sin(a) * cos(b) + cos(a) * sin(b)")), Answer::Unknown);
}

#[test]
fn files_as_people_save_them_give_the_same_rules() {
    let unindented: Vec<&str> = BUILTIN.lines().map(str::trim).collect();
    for text in [
        format!("\u{feff}{}", BUILTIN.replace('\n', "\r\n")),
        BUILTIN.replace('\n', "\r"),
        BUILTIN.replace(' ', "\t\u{a0}"),
        BUILTIN.replace("version 1", ""),
        unindented.join("\n\n"),
    ] {
        assert_eq!(parse_rules(&text, &[]).unwrap(), builtin());
    }
}

#[test]
fn wrong_files_name_the_line_and_the_cause() {
    for (text, message) in [
        ("version 2", "line 1: this is rule file version \"2\""),
        ("\nstabel x: a + b => a", "line 2: unknown tag \"stabel\"; the nearest valid name is \"stable\""),
        ("stable x: a + b => c", "\"c\" does not occur on the left side"),
        ("stable x: epx(a) => a", "the nearest valid name is \"exp\""),
        ("stable x: a + b => b + a\nstable x: -a => -a", "line 2: there is already a rule named \"x\""),
        ("stable x: a + b => b + a\nstable y -a => -a", "line 2: expected `TAG NAME: LEFT => RIGHT`"),
        ("stable x: a + b => b + a\na * b => b * a", "expected the end of the rule"),
        ("stable x: a * 1e999 => a", "not a finite number"),
    ] {
        let error = parse_rules(text, &[]).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
    assert!(parse_rules(&format!("stable x: {}a", "(".repeat(100_000)), &[]).is_err());
}

/// Whatever parses is also printed and read back, and Z3 and evaluation never contradict each other.
#[test]
fn mangled_rules_are_read_or_refused() {
    let words = [
        "(", ")", ",", "-", "*", "/", "+", "=>", "if", "a", "b", "i", "0", "1e", "2", "é", "\n", "#", ":", "max",
        "log", "",
    ];
    let (mut rng, rules, mut judged) = (fastrand::Rng::with_seed(4), builtin(), 0);
    for _ in 0..30_000 {
        let text = &rules[rng.usize(..rules.len())].text;
        let mut pieces: Vec<&str> = text.split_inclusive(|c: char| !c.is_alphanumeric()).collect();
        for _ in 0..rng.usize(1..4) {
            let (at, other) = (rng.usize(..pieces.len()), pieces[rng.usize(..pieces.len())]);
            pieces[at] = if rng.bool() { words[rng.usize(..words.len())] } else { other };
        }
        for rule in parse_rules(&pieces.concat(), &[]).unwrap_or_default() {
            assert_eq!(parse_rules(&rule.text, &[]).unwrap(), std::slice::from_ref(&rule));
            if judged < 60 && matches!(prove_rule(&rule), Answer::Refuted(_)) {
                assert!(!z3_proves(&rule), "{rule}");
                judged += 1;
            }
        }
    }
    assert_eq!(judged, 60);
}
