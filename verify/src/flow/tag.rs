//! A tag: a value's coordinate along one axis, as a function of the block and the loop counters.

use super::affine::axes;
use super::moves::{block_axis, counter_axis, is_served, previous_axis, thread_axis};
use super::verdict::{Failure, describe};
use super::walk::Counter;
use rustc_hash::FxHashMap;
use std::rc::Rc;
use superopt_ir::index::{Atom, Axis, Index};
use superopt_ir::thread::{Kernel, Stmt};

/// Later kinds absorb earlier ones when values are combined.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Tag {
    /// Nothing says that the value depends on the axis.
    Free,
    /// No element of any tensor: a word of zeros, or what a read that never runs would give.
    Padding,
    /// A position in `Tags::bases`, and a constant to add.
    At(u32, i64),
    /// It comes from values with different coordinates. A position in `Tags::clashes`.
    Clash(u32),
}

impl Tag {
    pub fn plus(self, steps: i64) -> Tag {
        if let Tag::At(base, offset) = self { Tag::At(base, offset + steps) } else { self }
    }
}

/// A tag for each thread.
pub(super) type Column = Rc<[Tag]>;

/// Where two tags met.
struct Clash<'k> {
    stmt: &'k Stmt,
    thread: usize,
    tags: [Tag; 2],
}

pub(super) struct Tags<'k> {
    kernel: &'k Kernel,
    bases: Vec<Index>,
    /// For each base, that of the first coordinate that it stands for, and how far each lies from there, in order.
    served: Vec<(u32, Vec<i64>)>,
    numbers: FxHashMap<Index, u32>,
    columns: FxHashMap<Index, Column>,
    in_blocks: FxHashMap<(u32, u32), Tag>,
    clashes: Vec<Clash<'k>>,
}

impl<'k> Tags<'k> {
    pub fn new(kernel: &'k Kernel) -> Self {
        let (numbers, columns, in_blocks) = Default::default();
        Tags { kernel, bases: Vec::new(), served: Vec::new(), numbers, columns, in_blocks, clashes: Vec::new() }
    }

    fn of(&mut self, index: Index) -> Tag {
        let offset = index.constant();
        Tag::At(self.number(index - offset), offset)
    }

    fn number(&mut self, base: Index) -> u32 {
        if let Some(&known) = self.numbers.get(&base) {
            return known;
        }
        let (mut first, mut distances) = (base.clone(), vec![0]);
        for (atom, apart) in base.parts() {
            if let Atom::Axis(axis) = *atom
                && is_served(axis)
            {
                first = first - Index::from(axis) * *apart;
                distances =
                    (0..axis.extent as i64).flat_map(|at| distances.iter().map(move |own| own + at * apart)).collect();
            }
        }
        distances.sort_unstable();
        distances.dedup();
        let first = (first != base).then(|| self.number(first));
        let number = self.bases.len() as u32;
        self.served.push((first.unwrap_or(number), distances));
        self.numbers.insert(base.clone(), number);
        self.bases.push(base);
        number
    }

    /// The coordinates that both tags stand for, if they are all of one's or a single one.
    pub fn common(&self, a: Tag, b: Tag) -> Option<Tag> {
        let (Tag::At(x, p), Tag::At(y, q)) = (a, b) else { return (a == b).then_some(a) };
        let ((first, own), (other_first, others)) = (&self.served[x as usize], &self.served[y as usize]);
        if others.len() < own.len() {
            return self.common(b, a);
        }
        let mut both = own.iter().filter(|&at| first == other_first && others.binary_search(&(at + p - q)).is_ok());
        match (both.next()?, 1 + both.count()) {
            (_, count) if count == own.len() => Some(a),
            (at, 1) => Some(Tag::At(*first, p + at)),
            _ => None,
        }
    }

    /// Each thread's tag for a coordinate, less the coordinate's constant.
    pub fn column(&mut self, coordinate: &Index) -> Column {
        let varying = coordinate.clone() - coordinate.constant();
        if let Some(known) = self.columns.get(&varying) {
            return known.clone();
        }
        let thread = thread_axis(self.kernel);
        let (mut own, mut shared) = (Index::from(0), Index::from(0));
        for (atom, coefficient) in varying.parts() {
            let part = Index::from(atom.clone()) * *coefficient;
            let side = if axes(&part) == [thread] { &mut own } else { &mut shared };
            *side = side.clone() + part;
        }
        let common = (!shared.mentions(thread)).then(|| self.of(shared.clone()));
        let column: Column = (0..thread.extent as i64)
            .map(|at| {
                common.unwrap_or_else(|| self.of(shared.with(thread, &at.into()))).plus(own.evaluate(&mut |_| at))
            })
            .collect();
        self.columns.insert(varying, column.clone());
        column
    }

    pub fn mentions(&self, tag: Tag, axis: Axis) -> bool {
        matches!(tag, Tag::At(base, _) if self.bases[base as usize].mentions(axis))
    }

    /// The tag at these values of some counters. It is free if it needs one that has no value.
    pub fn pinned(&mut self, tag: Tag, counters: &[Counter]) -> Tag {
        counters.iter().fold(tag, |tag, counter| match (tag, counter.value) {
            _ if !self.mentions(tag, counter_axis(counter.depth)) => tag,
            _ if counter.is_previous => {
                self.with(tag, counter_axis(counter.depth), &previous_axis(counter.depth).into())
            }
            (_, Some(value)) => self.with(tag, counter_axis(counter.depth), &value.into()),
            _ => Tag::Free,
        })
    }

    pub fn with(&mut self, tag: Tag, axis: Axis, value: &Index) -> Tag {
        let Tag::At(base, offset) = tag else { return tag };
        self.of(self.bases[base as usize].with(axis, value) + offset)
    }

    /// The tag in one block.
    pub fn in_block(&mut self, tag: Tag, block: u32) -> Tag {
        let Tag::At(base, offset) = tag else { return tag };
        let known = self.in_blocks.get(&(base, block)).copied().unwrap_or_else(|| {
            self.of(self.bases[base as usize].with(block_axis(self.kernel), &i64::from(block).into()))
        });
        self.in_blocks.insert((base, block), known);
        known.plus(offset)
    }

    /// The tag of a value that `stmt` computes from values with these tags.
    #[inline]
    pub fn join(&mut self, a: Tag, b: Tag, stmt: &'k Stmt, thread: usize) -> Tag {
        match (a, b) {
            (Tag::Clash(_), _) => a,
            (Tag::At(..), Tag::At(..)) if a != b => {
                self.common(a, b).unwrap_or_else(|| self.clash([a, b], stmt, thread))
            }
            _ => a.max(b),
        }
    }

    /// Equal tags stand for a value that outlives the iteration that its tag speaks of.
    #[cold]
    pub fn clash(&mut self, tags: [Tag; 2], stmt: &'k Stmt, thread: usize) -> Tag {
        if self.clashes.last().is_none_or(|last| !std::ptr::eq(last.stmt, stmt)) {
            self.clashes.push(Clash { stmt, thread, tags });
        }
        Tag::Clash(self.clashes.len() as u32 - 1)
    }

    /// What to say of a clash along `axis` that reaches `stmt`.
    pub fn explain(&self, clash: u32, axis: Axis, stmt: &'k Stmt) -> Failure<'k> {
        let Clash { stmt: origin, thread, tags } = self.clashes[clash as usize];
        let [Tag::At(x, p), Tag::At(y, q)] = tags else { unreachable!("only coordinates clash") };
        let bases = [x as usize, y as usize];
        let (a, b) = (self.bases[bases[0]].clone() + p, self.bases[bases[1]].clone() + q);
        let (first, second) = (show(&a), show(&b));
        let origin = if std::ptr::eq(origin, stmt) {
            String::new()
        } else {
            format!(" at {}, and get here", describe(self.kernel, origin))
        };
        let [own, others] = bases.map(|base| &self.served[base].1);
        let differs = somewhere(self.kernel, &(a - b), |apart| own.iter().all(|at| !others.contains(&(at + apart))));
        let cause = match tags[0] == tags[1] {
            true => format!("in thread {thread}, an element with {axis} = {first} outlives its iteration{origin}"),
            false => format!(
                "an element with {axis} = {first} and one with {axis} = {second} meet in thread {thread}{origin}"
            ),
        };
        Failure { is_refuted: differs, cause, stmt: Some(stmt) }
    }
}

/// An index over the block, the thread and loop counters, in words.
pub(super) fn show(index: &Index) -> String {
    let name = |axis: &Axis| match axis.name.checked_sub(2) {
        _ if is_served(*axis) => format!("(0..{})", axis.extent),
        Some(name) => format!("{}loop{}", ["", "previous_"][name as usize % 2], name / 2),
        None => ["block", "thread"][axis.name as usize].into(),
    };
    let operand = |inner: &Index| inner.as_axis().map_or_else(|| format!("({})", show(inner)), |axis| name(&axis));
    let part = |(atom, coefficient): &(Atom, i64)| {
        let atom = match atom {
            Atom::Axis(axis) => name(axis),
            Atom::Div(inner, by) => format!("({} / {by})", operand(inner)),
            Atom::Mod(inner, by) => format!("({} % {by})", operand(inner)),
            Atom::Data(..) => unreachable!("thread programs hold no terms"),
        };
        if *coefficient == 1 { atom } else { format!("{coefficient} * {atom}") }
    };
    let constant = (index.constant() != 0 || index.parts().is_empty()).then(|| index.constant().to_string());
    index.parts().iter().map(part).chain(constant).collect::<Vec<_>>().join(" + ")
}

/// Whether the index has a wanted value in one of the first blocks and iterations. Two forms of one function differ nowhere.
pub(super) fn somewhere(kernel: &Kernel, index: &Index, is_wanted: impl Fn(i64) -> bool) -> bool {
    let (block, thread) = (block_axis(kernel), thread_axis(kernel));
    (0..block.extent.min(1 << 12) as i64).flat_map(|at| [0, 1, 2].map(|step| (at, step))).any(|(at, step)| {
        is_wanted(index.evaluate(&mut |atom| match atom {
            Atom::Axis(axis) if *axis == block => at,
            Atom::Axis(axis) if *axis == thread => (at + step) % thread.extent as i64,
            Atom::Axis(axis) if !is_served(*axis) => step - i64::from(axis.name % 2),
            _ => 0,
        }))
    })
}

/// Gives counters their values in many tags, which mostly share a base.
pub(super) struct Pin {
    counters: Vec<Counter>,
    last: Option<(u32, Tag)>,
}

impl Pin {
    pub fn new(counters: [&[Counter]; 2]) -> Self {
        Pin { counters: counters.concat(), last: None }
    }

    #[inline]
    pub fn apply(&mut self, tags: &mut Tags, tag: Tag) -> Tag {
        let Tag::At(base, offset) = tag else { return tag };
        let known = self.last.filter(|(last, _)| *last == base);
        self.last.insert(known.unwrap_or_else(|| (base, tags.pinned(Tag::At(base, 0), &self.counters)))).1.plus(offset)
    }
}
