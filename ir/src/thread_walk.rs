//! Walks over the statements and expressions of a thread program.

use crate::thread::{Address, Element, Expr, Kernel, Note, Space, Stmt, WgmmaLeft};

/// The statements of a body in the order that they are printed, nested ones included.
pub fn statements(body: &[Stmt]) -> impl Iterator<Item = &Stmt> {
    let mut pending: Vec<&Stmt> = body.iter().rev().collect();
    std::iter::from_fn(move || {
        let stmt = pending.pop()?;
        pending.extend(stmt.bodies().into_iter().flatten().rev());
        Some(stmt)
    })
}

/// A body's own statements, each with the note that describes it.
pub fn noted(body: &[Stmt]) -> impl DoubleEndedIterator<Item = (&Stmt, Option<&Element>)> {
    body.iter().enumerate().map(|(at, stmt)| match body[..at].last() {
        Some(Stmt::Note(Note::Element(element))) => (stmt, Some(&**element)),
        _ => (stmt, None),
    })
}

fn visit(body: &mut [Stmt], change: &mut impl FnMut(&mut Stmt)) {
    for stmt in body {
        change(stmt);
        match stmt {
            Stmt::For { body, .. } => visit(body, change),
            Stmt::If { then, otherwise, .. } => [then, otherwise].into_iter().for_each(|body| visit(body, change)),
            _ => {}
        }
    }
}

fn replace(body: &mut Vec<Stmt>, by: &mut impl FnMut(Stmt) -> Vec<Stmt>) {
    for mut stmt in std::mem::take(body) {
        match &mut stmt {
            Stmt::For { body, .. } => replace(body, by),
            Stmt::If { then, otherwise, .. } => [then, otherwise].into_iter().for_each(|body| replace(body, by)),
            _ => {}
        }
        body.extend(by(stmt));
    }
}

impl Kernel {
    /// Puts any number of statements in the place of each, nested ones first.
    pub fn replace_statements(&mut self, mut by: impl FnMut(Stmt) -> Vec<Stmt>) {
        replace(&mut self.body, &mut by);
    }

    /// Visits every statement in the order of `statements`.
    pub fn change_statements(&mut self, mut change: impl FnMut(&mut Stmt)) {
        visit(&mut self.body, &mut change);
    }

    /// How many of the call's run-time sizes it takes: as far as the last that it reads.
    pub fn dims(&self) -> usize {
        let mut count = 0;
        let mut note = |expr: &mut Expr| count = if let Expr::Dim(dim) = expr { count.max(*dim + 1) } else { count };
        visit(&mut self.body.clone(), &mut |stmt| stmt.operands_mut().into_iter().for_each(|x| x.change(&mut note)));
        count as usize
    }
}

impl Address {
    fn operands_mut(&mut self) -> Vec<&mut Expr> {
        let rank = if let Space::Peer(rank) = &mut self.space { Some(rank) } else { None };
        std::iter::once(&mut self.offset).chain(rank).collect()
    }
}

impl Stmt {
    /// The name of its variant.
    pub fn kind(&self) -> String {
        match self {
            Self::For { .. } => "For".into(),
            Self::If { .. } => "If".into(),
            _ => format!("{self:?}").chars().take_while(char::is_ascii_alphabetic).collect(),
        }
    }

    /// A loop's body, or a branch's two.
    pub fn bodies(&self) -> Vec<&[Stmt]> {
        match self {
            Self::For { body, .. } => vec![body],
            Self::If { then, otherwise, .. } => vec![then, otherwise],
            _ => Vec::new(),
        }
    }

    /// The statement's own expressions, apart from the indices of the registers that it names.
    pub fn operands_mut(&mut self) -> Vec<&mut Expr> {
        match self {
            Self::Let(_, value) | Self::Assign(_, value) | Self::Set(_, value) => vec![value],
            Self::ShuffleXor { value, .. } | Self::If { condition: value, .. } => vec![value],
            Self::Declare(_, value) => value.iter_mut().collect(),
            Self::For { from, to, .. } => vec![from, to],
            Self::Load { from: address, .. } | Self::Store { to: address, .. } | Self::Prefetch(address) => {
                address.operands_mut()
            }
            Self::LoadMatrix { row, .. } | Self::StoreMatrix { row, .. } => vec![row],
            Self::Mma { left, right, .. } => left.iter_mut().chain(right).collect(),
            Self::Wgmma { left: WgmmaLeft::Shared(left), right, accumulate, .. } => {
                vec![&mut left.address, &mut right.address, accumulate]
            }
            Self::Wgmma { right, accumulate, .. } => vec![&mut right.address, accumulate],
            Self::MbarrierInit { barrier, .. } | Self::MbarrierArrive { barrier, .. } => vec![barrier],
            Self::CopyAsyncArrive { barrier } => vec![barrier],
            Self::MbarrierWait { barrier, parity } => vec![barrier, parity],
            Self::TmaLoad { coordinates, to, barrier, .. } => coordinates.iter_mut().chain([to, barrier]).collect(),
            Self::TmaPrefetch { coordinates, .. } => coordinates.iter_mut().collect(),
            Self::TmaStore { coordinates, from, .. } => coordinates.iter_mut().chain([from]).collect(),
            Self::CopyAsync { to, from, valid } => vec![to, &mut from.offset, valid],
            _ => Vec::new(),
        }
    }
}

impl Expr {
    /// Visits every subexpression, operands first, apart from the indices of registers.
    pub fn change(&mut self, change: &mut impl FnMut(&mut Expr)) {
        match self {
            Self::Apply(_, operands) | Self::Pack(_, operands) | Self::FusedPairs(_, operands) => {
                operands.iter_mut().for_each(|a| a.change(change))
            }
            Self::Xor(a, b) | Self::Unpack { word: a, part: b, .. } | Self::Field { word: a, part: b, .. } => {
                [a, b].into_iter().for_each(|a| a.change(change))
            }
            Self::Approx(_, a) | Self::Resize(_, a) | Self::Quotient(a, _) | Self::Remainder(a, _) => a.change(change),
            Self::Noted(value, _) => value.change(change),
            _ => {}
        }
        change(self);
    }
}
