//! Reads rule files. `docs/rules.md` gives the syntax.

use super::{Condition, Move, Pattern, Rule, Tier, numbers};
use crate::error::{Error, ErrorKind, Result, fail, nearest, quoted};
use crate::law::Law;
use crate::scalar::{Func, Monoid, Scalar};
use std::io::Read;
use std::path::Path;

const VERSION: &str = "1";
/// This also bounds how deep a pattern is.
const MOST_TOKENS: usize = 400;
const MOST_BYTES: usize = 1 << 20;
const MOST_RULES: usize = 1000;
const MOST_AXES: usize = 3;

const REDUCTIONS: [(&str, Monoid); 4] =
    [("sum", Monoid::Sum), ("prod", Monoid::Prod), ("max", Monoid::Max), ("min", Monoid::Min)];
const FUNCTIONS: [(&str, Func); 15] = [
    ("abs", Func::Abs),
    ("recip", Func::Recip),
    ("exp", Func::Exp),
    ("log", Func::Log),
    ("log1p", Func::Log1p),
    ("sqrt", Func::Sqrt),
    ("rsqrt", Func::Rsqrt),
    ("tanh", Func::Tanh),
    ("erf", Func::Erf),
    ("sin", Func::Sin),
    ("cos", Func::Cos),
    ("div", Func::Div),
    ("pow", Func::Pow),
    ("maximum", Func::Max),
    ("minimum", Func::Min),
];
const CONDITIONS: [&str; 5] = ["free", "positive", "nonnegative", "fits", "no_peak"];
const LAWS: [&str; 8] = ["inline", "split", "pick", "order", "chunk", "turn", "extend", "deal"];
/// The largest number in a law, and the most laws in a rule.
const LARGEST_IN_LAW: u64 = 1 << 30;
const MOST_MOVES: usize = 16;

/// Reads a rule file of UTF-8 or UTF-16.
pub fn load_rules(path: &Path, known: &[Rule]) -> Result<Vec<Rule>> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(MOST_BYTES as u64 + 1).read_to_end(&mut bytes));
    read.map_err(|cause| Error::new(ErrorKind::Io, format!("cannot read {}: {cause}", path.display())))?;
    if bytes.len() > MOST_BYTES {
        fail!(Limit, "a rule file may have at most {} MiB", MOST_BYTES >> 20);
    }
    let rules = parse_rules(&crate::text::decode(&bytes)?, known)?;
    if rules.is_empty() { fail!(Syntax, "the file has no rules") } else { Ok(rules) }
}

/// The rules of a file, none of which may share a name with another or with one of `known`.
pub fn parse_rules(text: &str, known: &[Rule]) -> Result<Vec<Rule>> {
    let mut rules: Vec<Rule> = Vec::new();
    for (line, entry) in entries(text) {
        match entry.to_lowercase().strip_prefix("version ") {
            Some(VERSION) => continue,
            Some(other) => {
                let cause = format!("this is rule file version {}, and only {VERSION} is known", quoted(other));
                return Err(Error::new(ErrorKind::Unsupported, cause).at(line));
            }
            None if rules.len() == MOST_RULES => fail!(Limit, "a rule file may have at most {MOST_RULES} rules"),
            None => rules.push(parse_rule(&entry, known.iter().chain(&rules)).map_err(|error| error.at(line))?),
        }
    }
    Ok(rules)
}

/// Each entry with its first line. A rule goes on until the next line with a colon, which only a rule's name is followed by.
fn entries(text: &str) -> Vec<(u32, String)> {
    let mut entries: Vec<(u32, String)> = Vec::new();
    let text = text.replace('\u{feff}', "").replace("\r\n", "\n");
    for (number, line) in (1..).zip(text.split(['\n', '\r'])) {
        let line = line.split('#').next().unwrap_or_default().split_whitespace().collect::<Vec<_>>().join(" ");
        let first = line.split(' ').next().unwrap_or_default().to_lowercase();
        let starts_entry =
            line.contains(':') || first == "version" || Tier::ALL.iter().any(|tier| first == tier.name());
        match entries.last_mut() {
            _ if line.is_empty() => {}
            Some((_, entry)) if entry.contains(':') && !starts_entry => entry.extend([" ", &line]),
            _ => entries.push((number, line)),
        }
    }
    entries
}

fn parse_rule<'a>(text: &str, mut earlier: impl Iterator<Item = &'a Rule>) -> Result<Rule> {
    let head = text.split_once(':').and_then(|(head, body)| Some((head.trim().split_once(' ')?, body)));
    let Some(((tag, name), body)) = head else {
        fail!(Syntax, "expected `TAG NAME: LEFT => RIGHT`, found {}", quoted(text))
    };
    let Some(tier) = Tier::ALL.into_iter().find(|tier| tier.name().eq_ignore_ascii_case(tag)) else {
        fail!(Name, "unknown tag {}{}", quoted(tag), nearest(tag, Tier::ALL.map(Tier::name)))
    };
    if !name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)) {
        fail!(Name, "the name {} may have only letters, digits, `-` and `_`", quoted(name));
    }
    if earlier.any(|rule| rule.name == name) {
        fail!(Name, "there is already a rule named {}", quoted(name));
    }
    let read = || {
        let mut parser = Parser { tokens: tokens(body)?, ..Parser::default() };
        let (from, to, conditions) = parser.equation()?;
        let moves = parser.moves()?;
        if tier == Tier::Strict && moves.iter().any(|own| !matches!(own, Move::Law(law) if !law.moves_roundings())) {
            fail!(Name, "`inline`, `pick`, `order` and `chunk` move roundings, so the rule must be `stable`");
        }
        let [values, types, axes] = parser.names;
        Ok(Rule { name: name.into(), tier, from, to, conditions, moves, values, types, axes, text: text.into() })
    };
    read().map_err(|error: Error| error.about("rule", name))
}

impl Rule {
    /// Patterns hold each number as the nearest `f64`. In this reading of the rule, a number that is changed by that
    /// is a value instead, whose name is its plain decimal. There is none if that decimal is too long to write out.
    pub fn as_written(&self) -> Option<Rule> {
        let tokens = tokens(self.text.split_once(':')?.1).ok()?;
        let mut parser = Parser { tokens, keeps_digits: true, ..Parser::default() };
        let (from, to, mut conditions) = parser.equation().ok()?;
        let [values, ..] = parser.names;
        let mut rule = Rule { from, to, values, ..self.clone() };
        for value in (0..rule.values.len()).filter(|&value| rule.number(value).is_some()) {
            conditions.extend((0..rule.axes.len()).map(|axis| Condition::Free { value, axis }));
        }
        rule.conditions = conditions;
        Some(if rule.values == self.values { self.clone() } else { rule })
    }

    /// The decimal that a value of [`Rule::as_written`] stands for.
    pub fn number(&self, value: usize) -> Option<&str> {
        Some(self.values[value].as_str()).filter(|name| name.starts_with(|c: char| c.is_ascii_digit()))
    }
}

/// The tokens, last first.
fn tokens(mut text: &str) -> Result<Vec<&str>> {
    let mut tokens = Vec::new();
    while let Some(first) = text.trim_start().chars().next() {
        text = text.trim_start();
        let is_number = first.is_ascii_digit();
        let continues = |&(at, c): &(usize, char)| {
            let is_exponent_sign = "+-".contains(c) && text[..at].ends_with(['e', 'E']);
            c.is_ascii_alphanumeric() || c == '_' || (is_number && (c == '.' || is_exponent_sign))
        };
        let length = match text.char_indices().take_while(continues).count() {
            0 if text.starts_with("=>") => 2,
            0 if "+-*/(),".contains(first) => 1,
            0 => fail!(Syntax, "unexpected character {first:?}"),
            length => length,
        };
        tokens.push(&text[..length]);
        text = &text[length..];
        if tokens.len() > MOST_TOKENS {
            fail!(Limit, "a rule may have at most {MOST_TOKENS} words and signs");
        }
    }
    tokens.reverse();
    Ok(tokens)
}

#[derive(Clone, Copy)]
enum Role {
    Value,
    Type,
    Axis,
}

#[derive(Default)]
struct Parser<'a> {
    tokens: Vec<&'a str>,
    /// By role.
    names: [Vec<String>; 3],
    /// Whether the left side, which alone introduces names, has been read.
    is_closed: bool,
    /// See [`Rule::as_written`].
    keeps_digits: bool,
}

impl Parser<'_> {
    fn equation(&mut self) -> Result<(Pattern, Pattern, Vec<Condition>)> {
        let from = self.sum()?;
        if from.operands().is_empty() {
            fail!(Syntax, "the left side must be more than a name or a number");
        }
        if self.names[Role::Axis as usize].len() > MOST_AXES {
            fail!(Limit, "a rule may have at most {MOST_AXES} axes");
        }
        self.is_closed = true;
        let has_only_laws = !self.tokens.contains(&"=>") && self.tokens.contains(&"then");
        let to = if has_only_laws { from.clone() } else { self.expect("=>").and_then(|()| self.sum())? };
        let mut conditions = Vec::new();
        while self.accept(if conditions.is_empty() { "if" } else { "," }) {
            conditions.push(self.condition()?);
        }
        Ok((from, to, conditions))
    }

    /// The rest of the rule.
    fn moves(&mut self) -> Result<Vec<Move>> {
        let mut moves = Vec::new();
        while self.accept(if moves.is_empty() { "then" } else { "," }) {
            let (found, word) = (self.found(), self.tokens.pop().unwrap_or_default());
            moves.push(match word {
                "inline" => Move::Inline,
                "order" => Move::Order,
                "pick" => Move::Law(Law::Pick),
                "split" => Move::Law(Law::Split(self.count()?)),
                "chunk" => Move::Law(Law::Chunk(self.count()?)),
                "turn" => Move::Law(Law::Turn(self.count()?)),
                "extend" => Move::Law(Law::Extend(self.count()?)),
                "deal" => Move::Law(Law::Deal(self.count()?)),
                _ => fail!(Name, "expected a law, found {found}{}", nearest(word, LAWS)),
            });
        }
        if moves.len() > MOST_MOVES {
            fail!(Limit, "a rule may name at most {MOST_MOVES} laws");
        }
        if !self.tokens.is_empty() {
            fail!(Syntax, "expected the end of the rule, found {}", self.found());
        }
        Ok(moves)
    }

    /// A law's number, in brackets.
    fn count(&mut self) -> Result<u64> {
        self.expect("(")?;
        let (found, count) = (self.found(), self.tokens.pop().and_then(|token| token.parse().ok()));
        let Some(count @ 1..=LARGEST_IN_LAW) = count else {
            fail!(Syntax, "expected a whole number from 1 to {LARGEST_IN_LAW}, found {found}")
        };
        self.expect(")").map(|()| count)
    }

    fn found(&self) -> String {
        self.tokens.last().map_or("the end of the rule".into(), |token| quoted(token))
    }

    fn accept(&mut self, token: &str) -> bool {
        self.tokens.pop_if(|next| *next == token).is_some()
    }

    fn expect(&mut self, token: &str) -> Result<()> {
        if self.accept(token) { Ok(()) } else { fail!(Syntax, "expected `{token}`, found {}", self.found()) }
    }

    fn name(&mut self, role: Role) -> Result<usize> {
        let what = ["a value", "a type", "an axis"][role as usize];
        let is_name = |token: &mut &str| token.starts_with(|c: char| c.is_ascii_alphabetic()) && *token != "if";
        let Some(name) = self.tokens.pop_if(is_name) else { fail!(Syntax, "expected {what}, found {}", self.found()) };
        if let Some(known) = self.names[role as usize].iter().position(|known| known == name) {
            return Ok(known);
        }
        if self.names.iter().flatten().any(|known| known == name) {
            fail!(Name, "{} is not {what} elsewhere in the rule", quoted(name));
        }
        if self.is_closed {
            fail!(Name, "{} does not occur on the left side", quoted(name));
        }
        self.names[role as usize].push(name.into());
        Ok(self.names[role as usize].len() - 1)
    }

    /// `NAME,` and then an expression.
    fn named_operand(&mut self, role: Role) -> Result<(usize, Pattern)> {
        let name = self.name(role)?;
        self.expect(",")?;
        Ok((name, self.sum()?))
    }

    fn condition(&mut self) -> Result<Condition> {
        let (found, word) = (self.found(), self.tokens.pop().unwrap_or_default());
        if !CONDITIONS.contains(&word) {
            fail!(Name, "expected a condition, found {found}{}", nearest(word, CONDITIONS));
        }
        self.expect("(")?;
        let condition = match word {
            "free" => {
                let value = self.name(Role::Value)?;
                self.expect(",")?;
                Condition::Free { value, axis: self.name(Role::Axis)? }
            }
            "positive" => Condition::Positive(self.name(Role::Value)?),
            "nonnegative" => Condition::NonNegative(self.name(Role::Value)?),
            "no_peak" => Condition::NoPeak(self.name(Role::Value)?),
            _ => self.named_operand(Role::Type).map(|(dtype, value)| Condition::Fits(dtype, value))?,
        };
        self.expect(")")?;
        Ok(condition)
    }

    fn sum(&mut self) -> Result<Pattern> {
        let mut left = self.product()?;
        while let Some(sign) = self.tokens.pop_if(|next| ["+", "-"].contains(next)) {
            left = Pattern::Map(if sign == "+" { Func::Add } else { Func::Sub }, vec![left, self.product()?]);
        }
        Ok(left)
    }

    fn product(&mut self) -> Result<Pattern> {
        let mut left = self.factor()?;
        while let Some(sign) = self.tokens.pop_if(|next| ["*", "/"].contains(next)) {
            let right = if sign == "*" { self.factor()? } else { Pattern::Map(Func::Recip, vec![self.factor()?]) };
            left = Pattern::Map(Func::Mul, vec![left, right]);
        }
        Ok(left)
    }

    fn factor(&mut self) -> Result<Pattern> {
        if self.accept("-") {
            return Ok(match self.factor()? {
                Pattern::Const(value) => Pattern::Const(Scalar::real(-value.to_f64())),
                other => Pattern::Map(Func::Neg, vec![other]),
            });
        }
        if let Some(number) = self.tokens.pop_if(|next| next.starts_with(|c: char| c.is_ascii_digit())) {
            return match number.parse::<f64>() {
                Ok(value) if self.keeps_digits && !numbers::is_kept(number, value) => self.long_number(number),
                Ok(value) if value.is_finite() => Ok(Pattern::Const(Scalar::real(value))),
                _ => fail!(Syntax, "{} is not a finite number", quoted(number)),
            };
        }
        let inside = match self.tokens[..] {
            [.., "("] => self.expect("(").and_then(|()| self.sum())?,
            [.., "(", function] => {
                self.tokens.truncate(self.tokens.len() - 2);
                self.call(function)?
            }
            _ => return Ok(Pattern::Value(self.name(Role::Value)?)),
        };
        self.expect(")")?;
        Ok(inside)
    }

    fn long_number(&mut self, number: &str) -> Result<Pattern> {
        let Some(name) = numbers::plain(number) else { fail!(Limit, "{} is too long to write out", quoted(number)) };
        let values = &mut self.names[Role::Value as usize];
        let position = values.iter().position(|known| *known == name).unwrap_or(values.len());
        values.extend((position == values.len()).then_some(name));
        Ok(Pattern::Value(position))
    }

    /// What stands between a function's brackets.
    fn call(&mut self, function: &str) -> Result<Pattern> {
        if function == "fit" {
            return self.named_operand(Role::Type).map(|(dtype, operand)| Pattern::Fit(dtype, Box::new(operand)));
        }
        if let Some(&(_, monoid)) = REDUCTIONS.iter().find(|(name, _)| *name == function) {
            return self.named_operand(Role::Axis).map(|(axis, body)| Pattern::Reduce(monoid, axis, Box::new(body)));
        }
        let Some(&(_, func)) = FUNCTIONS.iter().find(|(name, _)| *name == function) else {
            let valid = FUNCTIONS.iter().map(|f| f.0).chain(REDUCTIONS.iter().map(|r| r.0)).chain(["fit"]);
            fail!(Name, "unknown function {}{}", quoted(function), nearest(function, valid))
        };
        let mut operands = vec![self.sum()?];
        while operands.len() < func.arity() {
            self.expect(",")?;
            operands.push(self.sum()?);
        }
        Ok(Pattern::Map(func, operands))
    }
}
