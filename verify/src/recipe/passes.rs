//! The premises for streaming a sum and for narrowing a loop, stated on the fusion's own terms.
//!
//! The analyses that the emitter follows only say which claims to make. Z3 is given the terms themselves.

use crate::obligation::Obligation;
use crate::script::{Script, all, decimal};
use rustc_hash::FxHashMap;
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::fusion::{Fusion, Store};
use superopt_ir::index::Index;
use superopt_ir::masks::{self, Limit};
use superopt_ir::passes::{Reduction, Stream, reductions};
use superopt_ir::scalar::{Func, Scalar};
use superopt_ir::term::{Term, TermId, Terms};

/// Each reduction that is not streamed, followed by the sums that stream with it, and the masks that narrow their loop.
pub(crate) fn passes(fusion: &Fusion, stores: &[Store]) -> Vec<(Vec<Reduction>, Vec<Index>)> {
    let all = reductions(fusion, stores, |_, _| true);
    let pass = |leader: &Reduction| {
        let joins = |r: &&Reduction| r.stream.map_or(r.term, |stream| stream.max) == leader.term;
        let pass: Vec<Reduction> = all.iter().filter(joins).copied().collect();
        let masks = masks::required(&fusion.terms, &pass);
        (pass, masks)
    };
    all.iter().filter(|r| r.stream.is_none()).map(pass).collect()
}

pub(crate) fn pass_obligations(fusion: &Fusion, instance: usize) -> Vec<Obligation> {
    let (terms, mut obligations) = (&fusion.terms, Vec::new());
    let stages = fusion.pieces.iter().flat_map(|piece| [&piece.prologue, &piece.stores]);
    for (pass, masks) in stages.flat_map(|stores| passes(fusion, stores)) {
        obligations.extend(pass.iter().filter_map(|sum| Some(separable(terms, sum, sum.stream?, &pass[0]))));
        // The emitter may also run each of them in a pass of its own.
        let alone = pass.iter().flat_map(|r| masks::required(terms, &[*r]).into_iter().map(move |mask| (r, mask)));
        let together = pass.iter().flat_map(|r| masks.iter().map(move |mask| (r, mask.clone())));
        obligations.extend(alone.chain(together).map(|(reduction, mask)| neutral(terms, reduction, &mask, None)));
        for part in pass.chunks(1).chain([&pass[..]]) {
            for Limit { index, sign, data } in masks::limits(terms, part) {
                obligations.extend(part.iter().map(|reduction| neutral(terms, reduction, &index, Some((sign, data)))));
            }
        }
    }
    obligations.sort_by(|a, b| a.name.cmp(&b.name));
    obligations.dedup();
    obligations
        .into_iter()
        .map(|own| Obligation { name: format!("instance {instance}: {}", own.name), ..own })
        .collect()
}

/// The body at any shift d is exp(s - d)^power times its value at the shift s, so that it has the lemma's form.
fn separable(terms: &Terms, sum: &Reduction, Stream { max, power }: Stream, scores: &Reduction) -> Obligation {
    let mut script = Script::default();
    let [score, shift] = ["score", "shift"].map(|name| script.unknown(name, "Real", name.into()).0);
    let [shifted, unshifted] = [&shift, &score].map(|at| {
        let mut known = FxHashMap::from_iter([(scores.body, score.clone()), (max, at.clone())]);
        with_shift(terms, sum.body, max, &mut known, &mut script)
    });
    let gap = script.apply(Func::Sub, &[score, shift]);
    let factors = format!(" {}", script.apply(Func::Exp, &[gap])).repeat(power as usize);
    let name = format!("the sum {} depends on the max {max} only through exponentials", sum.term);
    script.claim(name, &format!("(= {shifted} (* 1.0 {unshifted}{factors}))"))
}

/// What does not depend on the max is unknown. So is what depends on it in an unmodelled way, anew at each shift.
fn with_shift(
    terms: &Terms,
    term: TermId,
    max: TermId,
    known: &mut FxHashMap<TermId, String>,
    script: &mut Script,
) -> String {
    if let Some(value) = known.get(&term) {
        return value.clone();
    }
    let value = match &terms[term] {
        Term::Const(value) if value.to_f64().is_finite() => decimal(value.to_f64()),
        _ if !terms.contains(term, max) => script.unknown("x", "Real", term.to_string()).0,
        Term::Map(func, args) if args[1..].iter().chain([&term]).all(|&t| terms.kind(t) == Kind::Real) => {
            let args: Vec<String> = args.iter().map(|&arg| with_shift(terms, arg, max, known, script)).collect();
            match func {
                Func::Select => script.define("Real", format!("(ite (= {} 0.0) {} {})", args[0], args[2], args[1])),
                Func::Cast(_) => script.unknown("rounded", "Real", format!("{func} {}", args[0])).0,
                _ => script.apply(*func, &args),
            }
        }
        _ => script.unknown("x", "Real", format!("{term} at {}", known[&max])).0,
    };
    known.insert(term, value.clone());
    value
}

/// A number or a truth value as a real, and whether it is -inf instead.
type Extended = (String, String);

/// Where the index, plus any multiple of data, is negative, the body is the identity. Unknown values are finite.
fn neutral(terms: &Terms, reduction: &Reduction, index: &Index, plus: Option<(i64, TermId)>) -> Obligation {
    let (mut script, mut known) = (Script::default(), FxHashMap::default());
    let (mut sum, mut mask) = (script.index(index), index.to_string());
    if let Some((sign, data)) = plus {
        let (value, _) = script.unknown("data", "Int", format!("the integer {data}"));
        known.insert(data, (format!("(to_real {value})"), "false".to_owned()));
        let sign = if sign > 0 { '+' } else { '-' };
        (sum, mask) = (format!("({sign} {sum} {value})"), format!("{mask} {sign} {data}"));
    }
    script.assume(format!("(< {sum} 0)"));
    let (value, is_least) = masked(terms, reduction.body, &mut known, &mut script);
    let goal = match constant(reduction.monoid.identity(terms.kind(reduction.body)), &mut script) {
        (_, least) if least == "true" => is_least,
        (identity, _) => all([format!("(not {is_least})"), format!("(= {value} {identity})")]),
    };
    script.claim(format!("the {} {} gains nothing where {mask} < 0", reduction.monoid, reduction.term), &goal)
}

fn constant(value: Scalar, script: &mut Script) -> Extended {
    match value.to_f64() {
        f64::NEG_INFINITY => ("0.0".into(), "true".into()),
        number if number.abs() < (1u64 << f64::MANTISSA_DIGITS) as f64 => (decimal(number), "false".into()),
        _ => (script.unknown("large", "Real", format!("{value:?}")).0, "false".into()),
    }
}

fn masked(terms: &Terms, term: TermId, known: &mut FxHashMap<TermId, Extended>, script: &mut Script) -> Extended {
    use Func::*;
    if let Some(value) = known.get(&term) {
        return value.clone();
    }
    let (other, finite) = (script.unknown("x", "Real", term.to_string()).0, "false".to_owned());
    let truth = |condition: String| (format!("(ite {condition} 1.0 0.0)"), finite.clone());
    let (value, is_least) = match &terms[term] {
        Term::Const(value) => constant(*value, script),
        Term::Test(index) if index.is_affine() => truth(format!("(>= {} 0)", script.index(index))),
        Term::Index(index) if index.is_affine() => (format!("(to_real {})", script.index(index)), finite),
        Term::Map(func, operands) => {
            let args: Vec<Extended> = operands.iter().map(|&arg| masked(terms, arg, known, script)).collect();
            let ((a, a_least), (b, b_least)) = (&args[0], &args[args.len() - 1]);
            let is_positive = |at: usize| terms.as_constant(operands[at]).is_some_and(|value| value.to_f64() > 0.0);
            let unless = |condition: String, value: &str| format!("(ite {condition} {value} {other})");
            let is_zero = |(value, least): &Extended| format!("(and (not {least}) (= {value} 0.0))");
            match (func, terms.kind(term)) {
                (Select, _) => (
                    format!("(ite (= {a} 0.0) {b} {})", args[1].0),
                    format!("(ite (= {a} 0.0) {b_least} {})", args[1].1),
                ),
                (Le | Lt, _) if Limit::of(terms, term).is_some() => {
                    truth(format!("({} {a} {b})", if *func == Le { "<=" } else { "<" }))
                }
                (Not, Kind::Bool) => truth(format!("(= {a} 0.0)")),
                (And, Kind::Bool) => truth(format!("(and (distinct {a} 0.0) (distinct {b} 0.0))")),
                (Or, Kind::Bool) => truth(format!("(or (distinct {a} 0.0) (distinct {b} 0.0))")),
                (Fit(_), _) => args[0].clone(),
                (Cast(_), _) if terms.kind(operands[0]) == Kind::Bool => truth(format!("(distinct {a} 0.0)")),
                // It has no infinity.
                (Cast(DType::F8e4m3), _) => (unless(is_zero(&args[0]), "0.0"), finite),
                (Cast(_), Kind::Real) => (unless(is_zero(&args[0]), "0.0"), a_least.clone()),
                (Exp, _) => (unless(a_least.clone(), "0.0"), finite),
                (Add, _) => (format!("(+ {a} {b})"), format!("(or {a_least} {b_least})")),
                (Sub, Kind::Real) => (unless(format!("(not {b_least})"), &format!("(- {a} {b})")), a_least.clone()),
                (Mul | Div, _) if is_positive(1) => (unless(is_zero(&args[0]), "0.0"), a_least.clone()),
                (Mul, _) if is_positive(0) => (unless(is_zero(&args[1]), "0.0"), b_least.clone()),
                (Mul, _) => (unless(format!("(or {} {})", is_zero(&args[0]), is_zero(&args[1])), "0.0"), finite),
                (Neg, _) => (unless(is_zero(&args[0]), "0.0"), finite),
                _ => (other, finite),
            }
        }
        _ => (other, finite),
    };
    let named = (script.define("Real", value), script.define("Bool", is_least));
    known.insert(term, named.clone());
    named
}
