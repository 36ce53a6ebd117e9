//! Says which element each access is meant to move, and which summand each update adds, for the proof.

use super::builder::Builder;
use super::memory::Place;
use super::ring::Window;
use super::scope::Emitter;
use superopt_ir::index::{Atom, Axis, Index};
use superopt_ir::term::TermId;
use superopt_ir::thread::{Element, Note, Stmt, Taken};
use superopt_ir::tile::View;

/// In the place of a vector's register axis, for single elements.
pub const NO_VECTOR: Axis = Axis { name: 0, extent: 1 };

/// An `Element` whose coordinates are still indices.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Meaning {
    offset: Index,
    at: Vec<(Axis, Index)>,
    serves: Vec<(Axis, u64, i64)>,
    view: Vec<Index>,
    rest: Index,
    along: Option<Axis>,
}

/// A `Taken` whose coordinates are still indices.
#[derive(Clone, Debug, PartialEq)]
pub struct Use {
    offset: Index,
    meaning: Meaning,
    element_bytes: u64,
}

impl Use {
    pub fn with(&self, register: Axis, value: &Index) -> Use {
        Use { offset: self.offset.with(register, value), meaning: self.meaning.with(register, value), ..*self }
    }

    pub fn note(&self, builder: &Builder) -> Taken {
        Taken { offset: builder.offset(&self.offset), element: self.meaning.element(builder, self.element_bytes) }
    }
}

impl Meaning {
    /// An element that has coordinates only where it is used.
    pub fn of_halo(offset: Index) -> Meaning {
        Meaning { rest: offset, ..Meaning::default() }
    }

    pub fn in_window<'a>(window: &Window, position: impl IntoIterator<Item = &'a Index>) -> Meaning {
        let at = window.axes.iter().copied().zip(position.into_iter().cloned()).collect();
        let view = window.view().dimensions.iter().map(|dimension| dimension.coordinate.clone()).collect();
        Meaning { offset: window.source.offset.clone(), at, view, along: Some(window.axes[0]), ..Meaning::default() }
    }

    /// The elements from `start` on along a contracted axis.
    pub fn of_slab(axis: Axis, start: Index) -> Meaning {
        Meaning { at: vec![(axis, start)], along: Some(axis), ..Meaning::default() }
    }

    /// With a coordinate along an axis that only data carries into the offset.
    pub fn also_at(mut self, axis: Axis, position: Index) -> Meaning {
        self.at.extend(self.at.iter().all(|(own, _)| *own != axis).then_some((axis, position)));
        self
    }

    pub fn with(&self, register: Axis, value: &Index) -> Meaning {
        let at = self.at.iter().map(|(axis, at)| (*axis, at.with(register, value))).collect();
        Meaning { at, rest: self.rest.with(register, value), ..self.clone() }
    }

    pub fn note(&self, builder: &Builder, element_bytes: u64) -> Stmt {
        Stmt::Note(Note::Element(self.element(builder, element_bytes).into()))
    }

    fn element(&self, builder: &Builder, element_bytes: u64) -> Element {
        Element {
            offset: self.offset.clone(),
            at: self.at.iter().map(|(axis, at)| (*axis, builder.offset(at))).collect(),
            serves: self.serves.clone(),
            view: self.view.clone(),
            rest: builder.offset(&self.rest),
            along: self.along,
            bytes: element_bytes as u32,
        }
    }
}

impl Emitter<'_, '_> {
    /// What `offset`, which the thread has as `placed`, means at each value of the register axes in that.
    pub fn uses(&mut self, offset: (&Index, View), placed: Index, element_bytes: u64) -> Box<Use> {
        let registers = self.builder.register_axes([&placed]);
        let meaning = self.meaning(offset, &Place::Global { buffer: 0, offset: placed.clone() }, &registers, NO_VECTOR);
        Use { offset: placed, meaning, element_bytes }.into()
    }

    /// The coordinates along `axes` for each value of the register axes `outer`, in vectors along `vector`.
    pub fn label(&mut self, (axes, view): (&[Axis], View), outer: &[Axis], vector: Axis) -> Meaning {
        let (mut at, mut serves, mut along) = (Vec::new(), Vec::new(), None);
        for &axis in axes {
            self.builder.is_noting = true;
            let position = self.place(&axis.into(), view);
            self.builder.is_noting = false;
            let is_along = position.stride(vector) == Some(1);
            // One element serves every value of the registers that the access does not loop over.
            let mut others = self.builder.register_axes([&position]);
            others.retain(|register| !(outer.contains(register) || (is_along && *register == vector)));
            let runs = others.iter().map(|&register| Some((axis, register.extent, position.stride(register)?)));
            if let Some(runs) = runs.collect::<Option<Vec<_>>>() {
                along = if is_along { Some(axis) } else { along };
                at.push((axis, others.iter().fold(position, |first, &register| first.with(register, &0.into()))));
                serves.extend(runs);
            }
        }
        Meaning { at, serves, along, ..Meaning::default() }
    }

    /// The label of a term's values as summands along `axis`.
    pub fn summands(&mut self, (term, view): (TermId, View), axis: Axis, outer: &[Axis], vector: Axis) -> Meaning {
        let axes = Vec::from_iter(self.free(term).iter().copied().filter(|&own| own != axis).chain([axis]));
        Meaning {
            offset: self.layout(axis).shift.clone().unwrap_or_default(),
            ..self.label((&axes, view), outer, vector)
        }
    }

    /// The meaning of an access to `place` for each value of the register axes `outer`, in vectors along `vector`.
    pub fn meaning(&mut self, (offset, view): (&Index, View), place: &Place, outer: &[Axis], vector: Axis) -> Meaning {
        // In global memory, an axis that only data carries into the offset gets its coordinate from that data.
        let mut axes = self.fusion().terms.free_in(std::slice::from_ref(offset));
        axes.retain(|&axis| offset.mentions(axis) || !matches!(place, Place::Global { .. }));
        let Meaning { at, serves, along, .. } = self.label((&axes, view), outer, vector);
        let mut named = Index::from(offset.constant());
        for (atom, coefficient) in offset.parts() {
            let (part, mut is_named) = (Index::from(atom.clone()) * *coefficient, true);
            part.walk(&mut |atom| match atom {
                Atom::Axis(axis) => is_named &= at.iter().any(|(named, _)| named == axis),
                Atom::Data(..) => is_named = false,
                _ => {}
            });
            named = if is_named { named + part } else { named };
        }
        let rest = match place {
            Place::Global { offset: placed, .. } if named != *offset => placed.clone() - self.place(&named, view),
            _ => 0.into(),
        };
        Meaning { offset: named, at, serves, view: Vec::new(), rest, along }
    }
}
