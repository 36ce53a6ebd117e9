//! Writes SMT-LIB about reals and indices.
//!
//! Z3 decides polynomials, and gets lost in functions with axioms. So each call of another function is a fresh real,
//! and the function's laws are stated for just those calls. Every law is true, so a proof is sound; a model may not be.

use crate::obligation::Obligation;
use rustc_hash::FxHashMap;
use superopt_ir::index::{Atom, Axis, Index};
use superopt_ir::scalar::Func;

/// With more exponentials than this, the law for sums is left out: it has an instance for every three.
const MOST_EXPONENTIALS: usize = 12;
const LARGEST_EXPANDED_POWER: u32 = 8;

#[derive(Default)]
pub(crate) struct Script {
    lines: Vec<String>,
    names: FxHashMap<String, String>,
    /// Calls of functions that are known only by their symmetry, with their operands and values.
    calls: Vec<(Func, String, String)>,
    /// Where the condition holds, exp of the first is the second.
    exponentials: Vec<[String; 3]>,
}

/// A finite number as its shortest decimal.
pub(crate) fn decimal(value: f64) -> String {
    let digits = format!("{}{}", value.abs(), if value.fract() == 0.0 { ".0" } else { "" });
    if value < 0.0 { format!("(- {digits})") } else { digits }
}

pub(crate) fn integer(value: i64) -> String {
    if value < 0 { format!("(- {})", value.unsigned_abs()) } else { value.to_string() }
}

pub(crate) fn all(conditions: impl IntoIterator<Item = String>) -> String {
    let mut conditions: Vec<String> = conditions.into_iter().filter(|condition| condition != "true").collect();
    match conditions.len() {
        0 => "true".into(),
        1 => conditions.remove(0),
        _ => format!("(and {})", conditions.join(" ")),
    }
}

impl Script {
    pub fn assume(&mut self, fact: impl AsRef<str>) {
        self.lines.push(format!("(assert {})", fact.as_ref()));
    }

    /// The constant that stands for `key`, and whether it is new. `hint` starts its name.
    pub fn unknown(&mut self, hint: &str, sort: &str, key: String) -> (String, bool) {
        self.named(hint, key, |name| format!("(declare-const {name} {sort})"))
    }

    /// A call of a function of integers about which nothing is known.
    pub fn uninterpreted(&mut self, hint: &str, sort: &str, args: &[String]) -> String {
        let sorts = vec!["Int"; args.len()].join(" ");
        let (name, _) =
            self.named(hint, format!("function {hint}"), |name| format!("(declare-fun {name} ({sorts}) {sort})"));
        format!("({name} {})", args.join(" "))
    }

    /// A name for an expression, so that sharing keeps the text short.
    pub fn define(&mut self, sort: &str, expression: String) -> String {
        self.named("t", expression.clone(), |name| format!("(define-fun {name} () {sort} {expression})")).0
    }

    fn named(&mut self, hint: &str, key: String, line: impl FnOnce(&str) -> String) -> (String, bool) {
        if let Some(known) = self.names.get(&key) {
            return (known.clone(), false);
        }
        let name = format!("{hint}.{}", self.names.len());
        self.lines.push(line(&name));
        self.names.insert(key, name.clone());
        (name, true)
    }

    /// An index as an integer. Each of its axes and data lies in its range.
    pub fn index(&mut self, index: &Index) -> String {
        let mut sum = format!("(+ 0 {}", integer(index.constant()));
        for (atom, coefficient) in index.parts() {
            let value = match atom {
                Atom::Div(inner, by) => format!("(div {} {by})", self.index(inner)),
                Atom::Mod(inner, by) => format!("(mod {} {by})", self.index(inner)),
                Atom::Axis(Axis { extent, .. }) | Atom::Data(_, extent) => {
                    let hint = if let Atom::Axis(axis) = atom { axis.to_string() } else { "data".into() };
                    let (name, is_new) = self.unknown(&hint, "Int", format!("{atom:?}"));
                    if is_new {
                        self.assume(format!("(and (<= 0 {name}) (< {name} {extent}))"));
                    }
                    name
                }
            };
            sum += &format!(" (* {} {value})", integer(*coefficient));
        }
        sum + ")"
    }

    /// The value of a function from reals to a real. Where it is undefined, nothing is known of it.
    pub fn apply(&mut self, func: Func, args: &[String]) -> String {
        let (a, b) = (&args[0], &args[args.len() - 1]);
        let expression = match func {
            Func::Fit(to) | Func::Cast(to) if !to.is_f8() => return a.clone(),
            Func::Neg => format!("(- {a})"),
            Func::Abs => format!("(ite (>= {a} 0.0) {a} (- {a}))"),
            Func::Add => format!("(+ {a} {b})"),
            Func::Sub => format!("(- {a} {b})"),
            Func::Mul => format!("(* {a} {b})"),
            Func::Max => format!("(ite (>= {a} {b}) {a} {b})"),
            Func::Min => format!("(ite (<= {a} {b}) {a} {b})"),
            Func::Div => format!("(* {a} {})", self.apply(Func::Recip, &args[1..])),
            Func::Log1p => return self.apply(Func::Log, &[format!("(+ 1.0 {a})")]),
            Func::Pow if let Some(power) = small_power(b) => format!("(* 1.0{})", format!(" {a}").repeat(power)),
            _ => return self.call(func, args),
        };
        self.define("Real", expression)
    }

    /// Where a function is defined.
    pub fn domain(&mut self, func: Func, args: &[String]) -> String {
        let (a, b) = (&args[0], &args[args.len() - 1]);
        match func {
            Func::Recip | Func::Div => format!("(distinct {b} 0.0)"),
            Func::Log | Func::Rsqrt => format!("(> {a} 0.0)"),
            Func::Log1p => format!("(> {a} (- 1.0))"),
            Func::Sqrt => format!("(>= {a} 0.0)"),
            Func::Pow if small_power(b).is_none() => {
                format!("(or (> {a} 0.0) {})", self.unknown("has_power", "Bool", format!("domain {a} {b}")).0)
            }
            _ => "true".into(),
        }
    }

    fn call(&mut self, func: Func, args: &[String]) -> String {
        let (y, is_new) = self.unknown(&func.to_string(), "Real", format!("{func} {}", args.join(" ")));
        if !is_new {
            return y;
        }
        let x = &args[0];
        match func {
            Func::Recip => self.assume(format!("(or (= {x} 0.0) (= (* {x} {y}) 1.0))")),
            Func::Sqrt => self.assume(format!("(and (>= {y} 0.0) (or (< {x} 0.0) (= (* {y} {y}) {x})))")),
            Func::Rsqrt => self.assume(format!("(and (> {y} 0.0) (or (<= {x} 0.0) (= (* {y} {y} {x}) 1.0)))")),
            Func::Exp => self.exponentials.push(["true".into(), x.clone(), y.clone()]),
            Func::Log => self.exponentials.push([format!("(> {x} 0.0)"), y.clone(), x.clone()]),
            Func::Tanh => {
                let grown = self.apply(Func::Exp, &[format!("(* 2.0 {x})")]);
                self.assume(format!("(= (* {y} (+ {grown} 1.0)) (- {grown} 1.0))"));
            }
            Func::Pow => {
                let log = self.apply(Func::Log, &args[..1]);
                self.exponentials.push([format!("(> {x} 0.0)"), format!("(* {} {log})", args[1]), y.clone()]);
            }
            Func::Erf | Func::Sin | Func::Cos => {
                self.assume(format!("(<= (- 1.0) {y} 1.0)"));
                self.calls.push((func, x.clone(), y.clone()));
            }
            _ => {}
        }
        y
    }

    /// The claim that `goal` follows from what was assumed.
    pub fn claim(mut self, name: String, goal: &str) -> Obligation {
        self.state_symmetries();
        self.state_laws_of_exp();
        self.assume(format!("(not {goal})"));
        Obligation { name, script: self.lines.join("\n") }
    }

    fn state_symmetries(&mut self) {
        let calls = std::mem::take(&mut self.calls);
        for (position, (func, a, y)) in calls.iter().enumerate() {
            for (other, b, z) in &calls[..=position] {
                if func == other {
                    let mirrored = if *func == Func::Cos { z.clone() } else { format!("(- {z})") };
                    self.assume(format!("(and (=> (= {a} {b}) (= {y} {z})) (=> (= {a} (- {b})) (= {y} {mirrored})))"));
                } else if ![*func, *other].contains(&Func::Erf) {
                    self.assume(format!("(=> (= {a} {b}) (= (+ (* {y} {y}) (* {z} {z})) 1.0))"));
                }
            }
        }
    }

    fn state_laws_of_exp(&mut self) {
        let mut all = std::mem::take(&mut self.exponentials);
        let count = all.len();
        all.push(["true", "0.0", "1.0"].map(String::from));
        for (position, [p, a, x]) in all[..count].iter().enumerate() {
            self.assume(format!("(=> {p} (> {x} 0.0))"));
            for [q, b, y] in &all[position + 1..] {
                let keeps_order = format!("(and (= (< {a} {b}) (< {x} {y})) (= (= {a} {b}) (= {x} {y})))");
                self.assume(format!("(=> (and {p} {q}) {keeps_order})"));
            }
            for [q, b, y] in all[position..count].iter().filter(|_| count <= MOST_EXPONENTIALS) {
                for [r, c, z] in all.iter().filter(|[_, c, _]| c != a && c != b) {
                    self.assume(format!("(=> (and {p} {q} {r}) (= (= (+ {a} {b}) {c}) (= (* {x} {y}) {z})))"));
                }
            }
        }
    }
}

fn small_power(exponent: &str) -> Option<usize> {
    (1..=LARGEST_EXPANDED_POWER).find(|&power| decimal(power.into()) == exponent).map(|power| power as usize)
}
