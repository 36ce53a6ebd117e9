//! Words two equal terms as a rewrite rule, with a variable for each part that they share.

use super::language::Language;
use rustc_hash::FxHashSet;
use superopt_ir::index::Axis;
use superopt_ir::scalar::Func;
use superopt_ir::term::{Term, TermId};

struct Writer<'a> {
    language: &'a mut Language,
    shared: FxHashSet<TermId>,
    variables: Vec<TermId>,
    axes: Vec<Axis>,
}

/// In the syntax of a rule file, without a tag and a name.
pub fn candidate_rule(language: &mut Language, from: TermId, to: TermId) -> String {
    let [left, right] = [from, to].map(|side| {
        FxHashSet::from_iter(language.parts(side).into_iter().map(|part| language.class(part)).collect::<Vec<_>>())
    });
    let mut writer = Writer { language, shared: &left & &right, variables: Vec::new(), axes: Vec::new() };
    let equation = format!("{} => {}", writer.text(from), writer.text(to));
    let mut conditions = Vec::new();
    for (variable, &term) in writer.variables.iter().enumerate() {
        let absent =
            writer.axes.iter().enumerate().filter(|(_, axis)| !writer.language.terms.free(term).contains(axis));
        conditions.extend(absent.map(|(axis, _)| format!("free({}, {})", name(VALUES, variable), name(AXES, axis))));
    }
    if conditions.is_empty() { equation } else { format!("{equation} if {}", conditions.join(", ")) }
}

const VALUES: &str = "abcdefgh";
const AXES: &str = "ijkl";

fn name(letters: &str, number: usize) -> String {
    letters.get(number..=number).map_or_else(|| format!("{}{number}", &letters[..1]), str::to_owned)
}

fn place<T: PartialEq>(list: &mut Vec<T>, item: T) -> usize {
    list.iter().position(|own| *own == item).unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    })
}

impl Writer<'_> {
    fn text(&mut self, term: TermId) -> String {
        let class = self.language.class(term);
        let is_variable = self.language.is_leaf(term) || self.shared.contains(&class);
        match self.language.terms[term].clone() {
            Term::Reduce(monoid, axis, body) if !is_variable => {
                let axis = name(AXES, place(&mut self.axes, axis));
                let body = match self.language.product(term) {
                    Some((_, [a, b])) => format!("fit(T, {}) * fit(T, {})", self.text(a), self.text(b)),
                    None => self.text(body),
                };
                format!("{monoid}({axis}, {body})")
            }
            Term::Map(func, operands) if !is_variable => {
                let texts: Vec<String> = operands.iter().map(|&operand| self.text(operand)).collect();
                match func {
                    Func::Mul => texts.join(" * "),
                    Func::Add => format!("({})", texts.join(" + ")),
                    Func::Sub => format!("({})", texts.join(" - ")),
                    Func::Neg => format!("(-({}))", texts[0]),
                    Func::Max => format!("maximum({})", texts.join(", ")),
                    Func::Min => format!("minimum({})", texts.join(", ")),
                    _ => format!("{func}({})", texts.join(", ")),
                }
            }
            _ => name(VALUES, place(&mut self.variables, class)),
        }
    }
}
