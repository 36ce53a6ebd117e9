//! What a ring's producer can fetch: any read whose tiles are boxes in some strided view of its tensor.
//!
//! A rectangle of a matrix is the plain case. A convolution's window is another: its contracted axis runs along the
//! channels and jumps from tap to tap, and its padding is what a box gets beyond the view's edges.
//!
//! It can also fetch rows that data picks, such as pages or tokens, one by one.

use crate::fusion::{Access, Fusion};
use crate::index::{Atom, Axis, Index, gcd};
use crate::law::conjuncts;
use crate::scalar::{Func, Scalar};
use crate::term::{TensorId, Term, TermId, Terms};

#[derive(Clone, Debug)]
pub struct RingSource {
    pub tensor: TensorId,
    pub offset: Index,
    pub element_bytes: u64,
    /// The value is 0 wherever one of these is out of its range, and the offset has it modulo its extent.
    edges: Vec<Dimension>,
    /// If data picks its rows, the value is 0 in those for which one of these fails.
    pub conditions: Vec<TermId>,
}

/// One axis of a view.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dimension {
    pub coordinate: Index,
    pub extent: u64,
    /// In elements.
    pub stride: u64,
}

/// Its first dimensions each follow one tiled axis, and the others are the same all over a tile.
#[derive(Clone, Debug)]
pub struct StridedView {
    pub start: u64,
    pub dimensions: Vec<Dimension>,
}

impl Dimension {
    /// What it adds to the offset.
    pub fn part(&self) -> Index {
        let (low, high) = self.coordinate.range();
        let is_inside = low >= 0 && high < self.extent as i64;
        (if is_inside { self.coordinate.clone() } else { self.coordinate.modulo(self.extent as i64) })
            * self.stride as i64
    }

    fn margins(&self) -> [Index; 2] {
        [self.coordinate.clone(), Index::from(self.extent as i64 - 1) - self.coordinate.clone()]
    }
}

impl RingSource {
    /// Nothing unless the term is a read, or a read with zeros around it or in the place of some rows.
    pub fn of(fusion: &Fusion, term: TermId) -> Option<RingSource> {
        let (terms, mut read, mut tests) = (&fusion.terms, term, Vec::new());
        while let Term::Map(Func::Select, args) = &terms[read]
            && [Scalar::real(0.0), Scalar::Int(0)].map(Some).contains(&terms.as_constant(args[2]))
        {
            tests.extend(conjuncts(terms, args[0]));
            read = args[1];
        }
        let Term::Read(tensor, offset, _) = &terms[read] else { return None };
        if !terms[read].operands().is_empty() {
            let source = RingSource { conditions: tests, ..RingSource::at(fusion, *tensor, &offset[0]) };
            return (terms.free(term) == terms.free(read) && source.has_whole_rows(terms)).then_some(source);
        }
        let margin = |&test: &TermId| if let Term::Test(margin) = &terms[test] { Some(margin.clone()) } else { None };
        let margins = tests.iter().map(margin).collect::<Option<Vec<Index>>>()?;
        let edge = |(atom, stride): &(Atom, i64)| {
            let &Atom::Mod(_, extent) = atom else { return None };
            let mut coordinates = margins.iter().flat_map(|own| [own.clone(), Index::from(extent - 1) - own.clone()]);
            let coordinate = coordinates.find(|own| own.modulo(extent) == atom.clone().into())?;
            let edge = Dimension { coordinate, extent: extent as u64, stride: u64::try_from(*stride).ok()? };
            edge.margins().iter().all(|own| margins.contains(own) || own.range().0 >= 0).then_some(edge)
        };
        let edges = Vec::from_iter(offset[0].parts().iter().filter_map(edge));
        let is_all_edges = margins.iter().all(|margin| edges.iter().any(|edge| edge.margins().contains(margin)));
        // A window has the axes of its offset, and a step of a whole extent leaves no trace there.
        let has_all_axes = terms.free_in(&margins).iter().all(|&axis| offset[0].mentions(axis));
        (is_all_edges && has_all_axes).then(|| RingSource { edges, ..RingSource::at(fusion, *tensor, &offset[0]) })
    }

    /// With no border.
    pub fn at(fusion: &Fusion, tensor: TensorId, offset: &Index) -> RingSource {
        RingSource {
            tensor,
            offset: offset.clone(),
            element_bytes: fusion.tensor(tensor).dtype.bytes(),
            edges: Vec::new(),
            conditions: Vec::new(),
        }
    }

    /// The terms that pick its rows.
    pub fn data(&self) -> Vec<TermId> {
        Term::Index(self.offset.clone()).operands()
    }

    pub fn is_picked(&self) -> bool {
        !self.data().is_empty()
    }

    /// Whether data decides only on whole rows of aligned chunks, and takes no reduction to do so.
    fn has_whole_rows(&self, terms: &Terms) -> bool {
        let Some((axis, length)) = self.run() else { return false };
        let is_plain = |part: TermId| terms[part].binder().is_none() && !terms.free(part).contains(&axis);
        let chunk = 16 / self.element_bytes;
        length == axis.extent
            && length.is_multiple_of(chunk)
            && (self.offset.clone() - axis).is_multiple_of(chunk as i64)
            && terms.reachable(self.data().into_iter().chain(self.conditions.clone())).into_iter().all(is_plain)
    }

    /// The axis along which elements are consecutive, and how many are before it jumps.
    pub fn run(&self) -> Option<(Axis, u64)> {
        self.stretch(self.offset.parts().iter().find(|(_, stride)| *stride == 1)?)
    }

    /// Those of a tile's axes along which the offset jumps, each with the length that no tile may reach beyond.
    pub fn jumps(&self, tiled: &[Axis]) -> Vec<(Axis, u64)> {
        let stretches = self.offset.parts().iter().filter_map(|part| self.stretch(part));
        stretches.filter(|(axis, length)| tiled.contains(axis) && *length < axis.extent).collect()
    }

    /// The axis of a part of the offset, and for how many of its values that part alone changes.
    fn stretch(&self, (atom, stride): &(Atom, i64)) -> Option<(Axis, u64)> {
        let (axis, length) = match atom {
            Atom::Axis(axis) => (*axis, axis.extent),
            Atom::Mod(inner, length) => (inner.as_axis()?, *length as u64),
            _ => return None,
        };
        let rest = self.offset.clone() - Index::from(atom.clone()) * *stride;
        let [far, near] =
            [(u32::MAX, axis.extent / length), (u32::MAX - 1, length)].map(|(name, extent)| Axis { name, extent });
        let digits = Index::from(far) * length as i64 + near;
        let mut others = [&rest].into_iter().chain(self.edges.iter().map(|edge| &edge.coordinate));
        (axis.extent.is_multiple_of(length) && !others.any(|own| own.with(axis, &digits).mentions(near)))
            .then_some((axis, length))
    }

    /// The view in which a tile is a box, given the tile's axes but for that of the runs. No tile may lie across a jump.
    pub fn view(&self, tiled: &[Axis]) -> Option<StridedView> {
        let (axis, length) = self.run().filter(|_| !self.is_picked())?;
        let mut edges = self.edges.clone();
        let run = Dimension { coordinate: Index::from(axis).modulo(length as i64), extent: length, stride: 1 };
        let mut rest = edges.iter().chain([&run]).fold(self.offset.clone(), |rest, own| rest - own.part());
        let mut dimensions = vec![run];
        // An affine offset keeps a dimension for each axis.
        let mut others = Vec::from_iter(rest.parts().iter().filter_map(|(atom, stride)| match atom {
            Atom::Axis(own) if self.offset.is_affine() && !tiled.contains(own) => Some((*stride, *own)),
            _ => None,
        }));
        others.sort_unstable();
        for own in tiled.iter().copied().chain(others.into_iter().map(|(_, own)| own)) {
            if let [(_, extent)] = self.jumps(&[own])[..] {
                let coordinate = Index::from(own).modulo(extent as i64);
                let (_, stride) = *rest.parts().iter().find(|(atom, _)| coordinate == atom.clone().into())?;
                rest = rest - coordinate.clone() * stride;
                dimensions.push(Dimension { coordinate, extent, stride: u64::try_from(stride).ok()? });
                continue;
            }
            let dimension = match edges.iter().position(|edge| edge.coordinate.mentions(own)) {
                Some(at) => edges.remove(at),
                None => {
                    let stride = rest.stride(own)?;
                    rest = rest - Index::from(own) * stride;
                    Dimension { coordinate: own.into(), extent: own.extent, stride: u64::try_from(stride).ok()? }
                }
            };
            let elsewhere = dimensions.iter().chain(&edges).any(|other| other.coordinate.mentions(own));
            if dimension.coordinate.stride(own) != Some(1) || elsewhere || rest.mentions(own) {
                return None;
            }
            dimensions.push(dimension);
        }
        dimensions.extend(edges);
        let (start, last) = rest.range();
        if let stride @ 1.. = rest.parts().iter().fold(0, |common, (_, coefficient)| gcd(common, *coefficient)) {
            let extent = ((last - start) / stride + 1) as u64;
            dimensions.push(Dimension { coordinate: (rest - start).floor_div(stride), extent, stride: stride as u64 });
        }
        Some(StridedView { start: u64::try_from(start).ok()?, dimensions })
    }
}

impl Fusion {
    /// The access behind a term that a tile program loads.
    pub fn loaded(&self, term: TermId) -> Option<Access> {
        let (tensor, offset) = match &self.terms[term] {
            Term::Read(tensor, offset, _) => (*tensor, offset[0].clone()),
            _ => RingSource::of(self, term).map(|source| (source.tensor, source.offset))?,
        };
        Some(self.access(tensor, &offset, Some(term)))
    }
}

impl StridedView {
    /// Whether TMA can copy its boxes out of a tensor of so many elements.
    pub fn suits_copies(&self, element_bytes: u64, elements: u64) -> bool {
        let mut sizes = self.dimensions[1..].iter().map(|own| own.stride).chain([self.start]);
        let last = self.dimensions.iter().map(|own| u128::from(own.extent - 1) * u128::from(own.stride)).sum::<u128>();
        self.dimensions.len() <= 5
            && self.dimensions.iter().all(|own| own.extent < 1 << 30)
            && sizes.all(|size| (size * element_bytes).is_multiple_of(16))
            && last + u128::from(self.start) < elements.into()
    }
}
