//! Feasibility, against exhaustive enumeration and on a family of realistic size.

use superopt_ir::formula::{Constraint, Formula, Symbol};
use superopt_verify::{Feasibility, feasible};

fn symbols(values: &[&[u64]]) -> Vec<Symbol> {
    values.iter().enumerate().map(|(at, values)| Symbol { name: format!("s{at}"), values: values.to_vec() }).collect()
}

fn at_most(reason: &str, need: impl Into<Formula>, limit: impl Into<Formula>) -> Constraint {
    Constraint { reason: reason.into(), need: need.into(), limit: limit.into() }
}

fn points(symbols: &[Symbol]) -> impl Iterator<Item = Vec<u64>> {
    (0..symbols.iter().map(|symbol| symbol.values.len()).product()).map(move |mut rest: usize| {
        let digit = |symbol: &Symbol| {
            let value = symbol.values[rest % symbol.values.len()];
            rest /= symbol.values.len();
            value
        };
        symbols.iter().map(digit).collect()
    })
}

fn random_formula(rng: &mut fastrand::Rng, depth: u32) -> Formula {
    if depth == 0 {
        return if rng.u8(..4) == 0 { rng.u64(1..40).into() } else { Formula::Symbol(rng.usize(..4)) };
    }
    let (a, b) = (random_formula(rng, depth - 1), random_formula(rng, depth - 1));
    [|a, b| a + b, |a, b| a * b, Formula::ceil_div, Formula::min, Formula::max][rng.usize(..5)](a, b)
}

#[test]
fn answers_agree_with_enumeration() {
    let symbols = symbols(&[&[8, 1, 2, 4], &[3, 5, 5, 7], &[6], &[1, 2, 3, 4, 12]]);
    let mut rng = fastrand::Rng::with_seed(1);
    let mut infeasible = 0;
    for _ in 0..150 {
        let constraints =
            ["a", "b", "c"].map(|name| at_most(name, random_formula(&mut rng, 2), random_formula(&mut rng, 2)));
        match feasible(&symbols, &constraints) {
            Feasibility::Feasible(values) => {
                assert!(points(&symbols).any(|point| point == values));
                assert!(constraints.iter().all(|constraint| constraint.holds(&values)));
            }
            Feasibility::Infeasible { reason, .. } => {
                let core: Vec<_> =
                    constraints.iter().filter(|c| reason.split(" and ").any(|r| r == c.reason)).collect();
                assert!(points(&symbols).all(|point| core.iter().any(|constraint| !constraint.holds(&point))));
                infeasible += 1;
            }
            Feasibility::Unknown => panic!("undecided: {constraints:?}"),
        }
    }
    assert!((20..130).contains(&infeasible));
}

#[test]
fn the_reason_names_only_the_constraints_in_conflict() {
    let (a, b) = (Formula::Symbol(0), Formula::Symbol(1));
    let constraints = [at_most("memory", a.clone() * 4, 16), at_most("other", b, 1), at_most("rows", 8, a)];
    let reason = "memory and rows";
    let answer = feasible(&symbols(&[&[2, 4, 8], &[1, 2]]), &constraints);
    assert!(matches!(answer, Feasibility::Infeasible { reason: given, core } if given == reason && core.len() == 2));
    assert_eq!(
        feasible(&symbols(&[&[]]), &[]),
        Feasibility::Infeasible { reason: "no value for s0".into(), core: Vec::new() }
    );
}

#[test]
fn a_tiled_product_is_decided_on_both_sides_of_its_best_time() {
    let (tiles, small): (&[u64], &[u64]) = (&[16, 32, 48, 64, 96, 128, 192, 256], &[1, 2, 3, 4, 6, 8, 12, 16]);
    let symbols = symbols(&[tiles, tiles, tiles, &small[1..], small, small, small, small]);
    let [m, n, k, stages, warps_m, warps_n, split, cluster] =
        [0, 1, 2, 3, 4, 5, 6, 7].map(|at| move || Formula::Symbol(at));
    let over = |total: u64, by: Formula| Formula::from(total).ceil_div(by);
    let registers = || (m() * n()).ceil_div(warps_m() * warps_n() * 32) + 40;
    let threads = || warps_m() * warps_n() * 32 + 32;
    let step = (m() * n() * k()).ceil_div(4096).max(((m() + n()) * k()).ceil_div(32));
    let waves = (over(3000, m()) * over(5128, n()) * split()).ceil_div(132);
    let time = waves * (over(1280, k() * split()) * step + over(4000, stages()));
    let within = |best: u64| {
        let constraints = [
            at_most("shared memory", stages() * (m() + n()) * k() * 2 + cluster() * m() * n(), 232_448),
            at_most("threads", threads(), 1024),
            at_most("registers", registers() * threads(), 65_536),
            at_most("registers", registers(), 255),
            at_most("warps", warps_m() * 16, m()),
            at_most("warps", warps_n() * 8, n()),
            at_most("cluster", cluster(), split()),
            at_most("time", time.clone(), best),
        ];
        feasible(&symbols, &constraints)
    };
    let mut best = u64::MAX;
    let reason = loop {
        match within(best) {
            Feasibility::Feasible(values) => best = time.evaluate(&values) * 9 / 10,
            Feasibility::Infeasible { reason, .. } => break reason,
            Feasibility::Unknown => panic!("undecided at {best}"),
        }
    };
    assert!(best < 100_000 && reason.ends_with("time"), "{best}: {reason}");
}
