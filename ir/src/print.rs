//! Programs and terms as text for people.

use crate::index::{Atom, Index};
use crate::program::{Definition, Program, Tensor};
use crate::scalar::Func;
use crate::term::{Term, TermId, Terms};
use rustc_hash::FxHashMap;
use std::fmt::{self, Write};

/// A subterm gets a name if it is used twice and is longer than this.
const SHARED_LENGTH: usize = 24;
/// Any subterm longer than this gets a name, so that lines stay short and printing stays linear.
pub(crate) const LONGEST: usize = 160;

/// A name as it is, if that is safe on one line of any comment; else quoted, with escapes.
pub fn name(name: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_.".contains(c);
    if name.chars().all(is_plain) && name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_') {
        return name.into();
    }
    let shown = |c: char| if is_plain(c) || " -:".contains(c) { c.to_string() } else { c.escape_unicode().to_string() };
    format!("\"{}\"", name.chars().map(shown).collect::<String>())
}

/// An infix operator and how tightly it binds.
fn infix(func: Func) -> Option<(&'static str, u8)> {
    Some(match func {
        Func::Or => ("|", 1),
        Func::And => ("&", 2),
        Func::Eq => ("==", 3),
        Func::Lt => ("<", 3),
        Func::Le => ("<=", 3),
        Func::Add => ("+", SUM),
        Func::Sub => ("-", SUM),
        Func::Mul => ("*", 5),
        Func::Div => ("/", 5),
        _ => return None,
    })
}

const COMPARISON: u8 = 3;
const SUM: u8 = 4;
const ATOM: u8 = 6;

/// The text of each term printed so far, and how tightly its outermost operator binds.
#[derive(Default)]
pub(crate) struct Texts(FxHashMap<TermId, (String, u8)>);

impl Texts {
    /// Prints a term whose operands are printed.
    pub fn add(&mut self, term: TermId, terms: &Terms, tensors: &[Tensor]) -> String {
        let (text, binding) = self.term(&terms[term], tensors);
        self.0.insert(term, (text.clone(), binding));
        text
    }

    pub fn rename(&mut self, term: TermId, name: String) {
        self.0.insert(term, (name, ATOM));
    }

    pub fn operand(&self, term: TermId, least: u8) -> String {
        let (text, binding) = &self.0[&term];
        if *binding < least { format!("({text})") } else { text.clone() }
    }

    pub fn index(&self, index: &Index) -> String {
        let inner = |inner: &Index| match inner.parts() {
            [(_, 1)] if inner.constant() == 0 => self.index(inner),
            _ => format!("({})", self.index(inner)),
        };
        let mut summands: Vec<(bool, String)> = Vec::new();
        for (atom, coefficient) in index.parts() {
            let text = match atom {
                Atom::Axis(axis) => axis.to_string(),
                Atom::Div(dividend, by) => format!("{}/{by}", inner(dividend)),
                Atom::Mod(dividend, by) => format!("{}%{by}", inner(dividend)),
                Atom::Data(term, _) => self.operand(*term, ATOM),
            };
            let factor = coefficient.unsigned_abs();
            summands.push((*coefficient < 0, if factor == 1 { text } else { format!("{text}*{factor}") }));
        }
        if index.constant() != 0 || summands.is_empty() {
            summands.push((index.constant() < 0, index.constant().unsigned_abs().to_string()));
        }
        summands.sort_by_key(|(negative, _)| *negative);
        let sign =
            |position, negative| [["", "0 - "], [" + ", " - "]][usize::from(position > 0)][usize::from(negative)];
        summands.iter().enumerate().flat_map(|(position, (negative, text))| [sign(position, *negative), text]).collect()
    }

    fn term(&self, term: &Term, tensors: &[Tensor]) -> (String, u8) {
        match term {
            Term::Const(value) => (value.to_string(), ATOM),
            Term::Index(index) => (self.index(index), if index.as_axis().is_some() { ATOM } else { SUM }),
            Term::Test(index) => (format!("{} >= 0", self.index(index)), COMPARISON),
            Term::Read(tensor, indices, _) => {
                let tensor = tensors.get(tensor.0 as usize).map_or(format!("tensor{}", tensor.0), |t| name(&t.name));
                let indices: Vec<String> = indices.iter().map(|index| self.index(index)).collect();
                (format!("{tensor}[{}]", indices.join(", ")), ATOM)
            }
            Term::Map(func, args) if let Some((sign, binding)) = infix(*func) => {
                let left = self.operand(args[0], binding + u8::from(binding == COMPARISON));
                (format!("{left} {sign} {}", self.operand(args[1], binding + 1)), binding)
            }
            Term::Map(func, args) => {
                let args: Vec<String> = args.iter().map(|&arg| self.operand(arg, 0)).collect();
                (format!("{func}({})", args.join(", ")), ATOM)
            }
            Term::Reduce(monoid, axis, body) => {
                (format!("{monoid}({axis} < {}: {})", axis.extent, self.operand(*body, 0)), ATOM)
            }
            Term::Scan(scan) => {
                let elements: Vec<String> = scan.elements.iter().map(|&own| self.operand(own, 0)).collect();
                let reach = [["<=", "<"], [">=", ">"]][usize::from(scan.reversed)][usize::from(scan.exclusive)];
                let (binder, at) = (scan.binder, self.index(&scan.at));
                (format!("{}({binder} {reach} {at}: {})", scan.combine, elements.join(", ")), ATOM)
            }
        }
    }
}

impl Terms {
    /// A term as a formula, followed by a `where` line for each shared or long subterm.
    /// A tensor that is not in `tensors` is shown by its number.
    pub fn show(&self, term: TermId, tensors: &[Tensor]) -> String {
        let parts = self.reachable([term]);
        let mut uses: FxHashMap<TermId, usize> = FxHashMap::default();
        parts.iter().flat_map(|&part| self[part].operands()).for_each(|operand| *uses.entry(operand).or_default() += 1);
        let (mut texts, mut clauses) = (Texts::default(), Vec::new());
        for part in parts {
            let text = texts.add(part, self, tensors);
            if uses.get(&part).is_some_and(|&uses| text.len() > if uses > 1 { SHARED_LENGTH } else { LONGEST }) {
                let label = format!("${}", clauses.len());
                clauses.push(format!("\n    where {label} = {text}"));
                texts.rename(part, label);
            }
        }
        texts.operand(term, 0) + &clauses.concat()
    }
}

impl Program {
    /// A term over this program's tensors.
    pub fn show(&self, term: TermId) -> String {
        self.terms.show(term, &self.tensors)
    }

    /// Such as `y[i0 < 4]: f32 = sum(i1 < 8: x[i0, i1])`.
    pub fn show_definition(&self, definition: &Definition) -> String {
        let tensor = self.tensor(definition.tensor);
        let axes: Vec<String> = definition.axes.iter().map(|axis| format!("{axis} < {}", axis.extent)).collect();
        format!("{}[{}]: {} = {}", name(&tensor.name), axes.join(", "), tensor.dtype, self.show(definition.body))
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for input in self.inputs.iter().map(|&input| self.tensor(input)) {
            let role = if input.constant { "constant" } else { "input" };
            writeln!(f, "{role} {}{:?}: {}", name(&input.name), input.shape, input.dtype)?;
        }
        for definition in &self.definitions {
            writeln!(f, "{}", self.show_definition(definition))?;
        }
        let outputs: Vec<String> = self.outputs.iter().map(|&output| name(&self.tensor(output).name)).collect();
        write!(f, "output {}", outputs.join(", "))?;
        f.write_char('\n')
    }
}
