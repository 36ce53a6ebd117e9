//! Reads an einsum equation, giving letters to the axes under `...` and writing out an implicit result.

use crate::op::Equation;
use superopt_ir::error::{Result, fail, quoted};

/// The letters before and after `...`, the second absent if there is none.
fn sides(term: &str) -> Result<(&str, Option<&str>)> {
    let (before, after) = term.split_once("...").map_or((term, None), |(before, after)| (before, Some(after)));
    if let Some(odd) = before.chars().chain(after.unwrap_or_default().chars()).find(|c| !c.is_ascii_alphabetic()) {
        fail!(Syntax, "the equation has {odd:?} in {}, where only letters and one \"...\" may stand", quoted(term));
    }
    Ok((before, after))
}

pub(crate) fn read(text: &str, shapes: &[&[u64]]) -> Result<Equation> {
    let text: String = text.split_whitespace().collect();
    let (left, right) = text.split_once("->").map_or((&text[..], None), |(left, right)| (left, Some(right)));
    let terms = left.split(',').map(sides).collect::<Result<Vec<_>>>()?;
    if terms.len() != shapes.len() {
        fail!(Shape, "the equation has {} operand(s), and the node has {}", terms.len(), shapes.len());
    }
    let mut hidden = Vec::new();
    for (&(before, after), shape) in terms.iter().zip(shapes) {
        let named = before.len() + after.map_or(0, str::len);
        if named > shape.len() || (after.is_none() && named < shape.len()) {
            fail!(Shape, "the equation has {named} letter(s) for an operand of shape {shape:?}");
        }
        hidden.push(shape.len() - named);
    }
    let most = hidden.iter().copied().max().unwrap_or(0);
    let spare: Vec<char> = ('A'..='Z').chain('a'..='z').filter(|&letter| !text.contains(letter)).take(most).collect();
    if spare.len() < most {
        fail!(Limit, "an equation may have at most 52 axes, those under \"...\" included");
    }
    let expand = |(before, after): (&str, Option<&str>), hidden: usize| -> Vec<char> {
        let middle = if after.is_some() { &spare[most - hidden..] } else { &[] };
        before.chars().chain(middle.iter().copied()).chain(after.unwrap_or_default().chars()).collect()
    };
    let once: String = ('A'..='Z').chain('a'..='z').filter(|&letter| left.matches(letter).count() == 1).collect();
    let result = expand(right.map_or(Ok(("", Some(&once[..]))), sides)?, most);
    Ok(Equation {
        operands: terms.into_iter().zip(hidden).map(|(term, hidden)| expand(term, hidden)).collect(),
        result,
    })
}
