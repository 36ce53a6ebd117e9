//! Formulas in prefix notation, as in `(add x (exp y))`.

use std::fmt;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Formula {
    pub head: &'static str,
    pub operands: Vec<Formula>,
}

impl Formula {
    pub fn parse(text: &'static str) -> Formula {
        let mut open = vec![Formula { head: "", operands: Vec::new() }];
        for word in text.split_whitespace() {
            open.push(Formula { head: word.trim_matches(['(', ')']), operands: Vec::new() });
            for _ in 0..word.matches(')').count() + usize::from(!word.starts_with('(')) {
                let done = open.pop().expect("brackets are balanced");
                open.last_mut().expect("brackets are balanced").operands.push(done);
            }
        }
        open.remove(0).operands.remove(0)
    }

    /// The formula with each leaf replaced for which `value` has an answer.
    pub fn filled(&self, value: &mut impl FnMut(&'static str) -> Option<Formula>) -> Formula {
        let own = if self.operands.is_empty() { value(self.head) } else { None };
        own.unwrap_or_else(|| Formula {
            head: self.head,
            operands: self.operands.iter().map(|operand| operand.filled(value)).collect(),
        })
    }

    pub fn size(&self) -> usize {
        1 + self.operands.iter().map(Formula::size).sum::<usize>()
    }

    /// The part at this position in preorder.
    pub fn part_mut(&mut self, mut position: usize) -> &mut Formula {
        if position == 0 {
            return self;
        }
        for operand in &mut self.operands {
            if position <= operand.size() {
                return operand.part_mut(position - 1);
            }
            position -= operand.size();
        }
        unreachable!("the position is below the size")
    }
}

impl fmt::Display for Formula {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.operands.is_empty() {
            return f.write_str(self.head);
        }
        write!(f, "({}", self.head)?;
        self.operands.iter().try_for_each(|operand| write!(f, " {operand}"))?;
        f.write_str(")")
    }
}
