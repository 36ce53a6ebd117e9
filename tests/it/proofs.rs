//! `superopt rules`, `equiv` and `check`, as a user meets them.

use crate::command::Home;
use std::fs;

#[test]
fn rules_lists_every_rule_and_lemma_as_proved() {
    let listing = Home::new().succeeds("rules");
    for rule in superopt_rewrite::builtin_rules() {
        assert!(listing.contains(&format!("proved     {rule}\n")), "{listing}");
    }
    assert!(listing.contains("proved     lemma streaming: "), "{listing}");
}

#[test]
fn only_proved_rules_are_used() {
    let home = Home::new();
    fs::write(home.path("true.txt"), "stable negate-later: sum(i, -a) => -sum(i, a)").unwrap();
    fs::write(home.path("false.txt"), "stable sign: max(i, a * c) => max(i, a) * c if free(c, i)").unwrap();
    fs::write(home.path("hard.txt"), "stable double: sin(a + a) => 2 * sin(a) * cos(a)").unwrap();
    fs::write(home.path("wrong.txt"), "# mine\nstable typo: sum(i, a) => summ(i, a)").unwrap();
    assert!(home.succeeds("rules --rules true.txt").contains("proved     stable negate-later"));
    home.succeeds("g.json -o with --rules true.txt");

    let listed = home.run("rules --rules false.txt");
    assert!(listed.status == 1 && listed.out.contains("counterexample: with a[i] = ["), "{listed:?}");
    assert_eq!(home.run("rules --rules hard.txt").status, 3);
    home.fails("g.json -o out --rules false.txt", 1, "rule \"sign\" is false; counterexample: with a[i] = [");
    home.fails("g.json -o out --rules hard.txt", 3, "neither proved nor refuted");
    home.fails("g.json -o out --rules wrong.txt", 2, "wrong.txt: line 2: rule \"typo\": unknown function");
    home.fails("rules --rules absent.txt", 2, "cannot read absent.txt");
    assert!(!home.path("out").exists());
}
