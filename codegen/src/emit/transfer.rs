//! Loads and stores between memory and registers, in the widest vectors that are known to be aligned.

use super::builder::{Role, only_if, position, volume};
use super::evaluate::DataAxes;
use super::memory::Place;
use super::note::{Meaning, Use};
use super::scope::Emitter;
use super::value::{Array, Value, register_type, transfer_type};
use superopt_ir::dtype::DType;
use superopt_ir::family::Engine;
use superopt_ir::fusion::{Access, Store};
use superopt_ir::halo::merge_overlaps;
use superopt_ir::index::{Atom, Axis, Index};
use superopt_ir::term::TermId;
use superopt_ir::thread::{Expr, Stmt, Ty};
use superopt_ir::tile::{Tile, View};

const LINE_BYTES: i64 = 128;

/// How a thread moves its elements of a tile: one vector for each value of `outer` and `chunk`.
struct Transfer {
    place: Place,
    dtype: DType,
    inside: Vec<Index>,
    outer: Vec<Axis>,
    /// The register axis along which elements are consecutive. It is `chunk * width + 0..width`.
    along: Axis,
    chunk: Axis,
    width: u64,
    meaning: Meaning,
    /// Register axes that each stand for a sum of others.
    halos: Vec<(Axis, Index)>,
    /// With halos, which element each use of the registers means.
    uses: Option<Box<Use>>,
}

impl Transfer {
    fn loops(&self) -> Vec<Axis> {
        [self.outer.clone(), vec![self.chunk]].concat()
    }

    fn element(&self, number: u64) -> Index {
        Index::from(self.chunk) * self.width as i64 + number as i64
    }

    fn per_register(&self) -> u64 {
        (4 / self.dtype.bytes()).clamp(1, self.width)
    }

    fn inside_at(&self, number: u64) -> Vec<Index> {
        self.inside.iter().map(|condition| condition.with(self.along, &self.element(number))).collect()
    }

    /// Whether an edge can fall inside a vector.
    fn is_cut(&self) -> bool {
        let (first, last) = (self.inside_at(0), self.inside_at(self.width - 1));
        first.iter().zip(&last).any(|(a, b)| a.floor_div(self.width as i64) != b.floor_div(self.width as i64))
    }
}

impl Emitter<'_, '_> {
    fn plan_transfer(
        &mut self,
        place: Place,
        element: (&Index, View),
        dtype: DType,
        inside: Vec<Index>,
        data: &DataAxes,
    ) -> Transfer {
        let (position, fixed) = place.indices();
        let fixed: Vec<&Index> = data.iter().flat_map(|(_, value)| value.indices()).chain(fixed).collect();
        let mut outer = self.builder.register_axes(fixed.iter().copied().chain(&inside).chain([position]));
        let vector = outer.iter().position(|&axis| {
            self.context.is_vector(axis)
                && position.stride(axis) == Some(1)
                && fixed.iter().all(|index| !index.mentions(axis))
        });
        let along = match vector {
            Some(at) => outer.remove(at),
            None => self.builder.axis("only", 1, Role::Register),
        };
        let mut width = along.extent.min(16 / dtype.bytes());
        while !(position.clone() - along).is_multiple_of(width as i64) {
            width /= 2;
        }
        let chunk = self.builder.axis("chunk", along.extent / width, Role::Register);
        let meaning = self.meaning(element, &place, &outer, along);
        Transfer { place, dtype, inside, outer, along, chunk, width, meaning, halos: Vec::new(), uses: None }
    }

    /// `whole` where all of a vector is inside its tensor, and `single` for each element inside of a vector that is cut.
    fn guarded(&self, transfer: &Transfer, whole: Vec<Stmt>, cut: impl FnOnce() -> Vec<Stmt>) -> Vec<Stmt> {
        if !transfer.is_cut() {
            return only_if(self.builder.all_hold(&transfer.inside_at(0)), whole);
        }
        let mut ends = transfer.inside_at(0);
        ends.extend(
            transfer.inside_at(transfer.width - 1).into_iter().filter(|end| !transfer.inside_at(0).contains(end)),
        );
        vec![Stmt::If { condition: self.builder.all_hold(&ends), then: whole, otherwise: cut() }]
    }

    fn address(&self, transfer: &Transfer, number: u64) -> superopt_ir::thread::Address {
        transfer.place.with(transfer.along, &transfer.element(number)).address(self.builder, transfer.dtype.bytes())
    }

    fn note(&self, transfer: &Transfer, number: u64) -> Stmt {
        transfer.meaning.with(transfer.along, &transfer.element(number)).note(self.builder, transfer.dtype.bytes())
    }

    fn plan_load(&mut self, read: TermId, view: View) -> (Transfer, DataAxes) {
        let Access { tensor, offset, .. } = self.fusion().loaded(read).expect("only reads are loaded");
        let (place, inside, data) = match self.staged(read, view) {
            Some(place) => (place, Vec::new(), Vec::new()),
            None => {
                let (place, data) = self.locate(tensor, &offset, view, false);
                (place, self.inside(self.free(read), view), data)
            }
        };
        let tensor = self.fusion().tensor(tensor);
        if let Place::Global { buffer, offset: placed } = &place
            && self.shared.engine == Engine::Fma
            && data.is_empty()
            && let Some((merged, halos)) = self.with_halos(placed)
        {
            // An element has no one place along the axes of a halo. What lies beyond them is masked where it is used.
            let mut inside = vec![Index::from(tensor.elements() as i64 - 1) - merged.clone(), merged.clone()];
            inside.retain(|condition| !self.holds(condition));
            let uses = Some(self.uses((&offset, view), placed.clone(), tensor.dtype.bytes()));
            let (meaning, place) =
                (Meaning::of_halo(merged.clone()), Place::Global { buffer: *buffer, offset: merged });
            let transfer = self.plan_transfer(place, (&offset, view), tensor.dtype, inside, &data);
            return (Transfer { halos, uses, meaning, ..transfer }, data);
        }
        (self.plan_transfer(place, (&offset, view), tensor.dtype, inside, &data), data)
    }

    /// An offset with one register axis for each overlapping sum of them, and those sums, if that takes fewer loads.
    fn with_halos(&mut self, offset: &Index) -> Option<(Index, Vec<(Axis, Index)>)> {
        let (registers, mut halos) = (self.builder.register_axes([offset]), Vec::new());
        let is_of_registers = |atom: &Atom| {
            let axes = self.shared.fusion.terms.free_in(&[atom.clone().into()]);
            axes.iter().all(|axis| registers.contains(axis))
        };
        let merged = merge_overlaps(offset, &is_of_registers, &mut |sum| {
            let (low, high) = sum.range();
            let axis = self.builder.axis("halo", (high - low + 1) as u64, Role::Register);
            halos.push((axis, sum - low));
            Index::from(axis) + low
        });
        (volume(&self.builder.register_axes([&merged])) < volume(&registers)).then_some((merged, halos))
    }

    /// What the phase's own body loads may have been loaded early.
    pub fn load_once(&mut self, tile: Tile) {
        if !self.scope().known.contains_key(&tile) {
            self.acquire(tile.term);
            let value = self.load(tile.term, tile.view);
            self.define(tile.term, tile.view, value);
        }
    }

    /// Elements outside the tensor read as 0, but for those of a halo.
    fn load(&mut self, read: TermId, view: View) -> Value {
        if let Some(fragments) = self.load_fragments(read, view) {
            return fragments;
        }
        let (transfer, data) = self.plan_load(read, view);
        let (dtype, per_register) = (transfer.dtype, transfer.per_register());
        let ty = transfer_type(dtype);
        let all = [transfer.outer.clone(), vec![transfer.along]].concat();
        let var = self.builder.var(&self.hint(read), ty, Some(volume(&all) / per_register));
        let zero = match ty {
            Ty::F32 => Expr::float(0.0),
            Ty::I64 => Expr::I64(0),
            _ => Expr::Word(0),
        };
        self.emit([Stmt::Declare(var, (!transfer.inside.is_empty()).then(|| zero.clone()))]);
        let unpacked = |array: Array, per_word: u64| match ty {
            Ty::Word => Value::Packed { array, dtype, per_word: per_word as i64, ty: register_type(dtype.kind()) },
            _ => Value::Array(array),
        };
        let singles = transfer.is_cut().then(|| self.builder.var("edge", ty, Some(transfer.width)));

        let builder = &*self.builder;
        let register = |number: u64| {
            let slot = position(&all).with(transfer.along, &transfer.element(number));
            builder.registers(var, &slot.floor_div(per_register as i64))
        };
        let bytes = dtype.bytes() as u32;
        let whole =
            Stmt::Load { into: register(0), from: self.address(&transfer, 0), bytes: bytes * transfer.width as u32 };
        let mut body = self.bind(&data);
        body.extend(self.guarded(&transfer, vec![self.note(&transfer, 0), whole], || {
            let Some(singles) = singles else { return Vec::new() };
            let mut cut = vec![Stmt::Declare(singles, Some(zero))];
            for number in 0..transfer.width {
                let into = builder.registers(singles, &(number as i64).into());
                let load = Stmt::Load { into, from: self.address(&transfer, number), bytes };
                cut.extend(only_if(
                    builder.all_hold(&transfer.inside_at(number)),
                    vec![self.note(&transfer, number), load],
                ));
            }
            let loaded = unpacked(Array::new(singles, transfer.along.into()), 1);
            cut.extend((0..transfer.width).step_by(per_register as usize).map(|number| {
                let packed = loaded.pack(builder, dtype, transfer.along, &(number as i64).into(), per_register as i64);
                Stmt::Set(register(number), packed)
            }));
            cut
        }));
        self.emit_unrolled(&transfer.loops(), body);
        let slot = transfer.halos.iter().fold(position(&all), |slot, (axis, sum)| slot.with(*axis, sum));
        unpacked(Array { var, slot, uses: transfer.uses }, per_register)
    }

    /// Asks for the thread's elements of a read to be brought into L2.
    pub fn prefetch(&mut self, read: TermId, view: View) {
        let (transfer, _) = self.plan_load(read, view);
        // One request fetches a whole line, so registers that stay within one skip theirs.
        let starts_line = transfer.outer.iter().filter_map(|&register| {
            let bytes = transfer.place.indices().0.stride(register)? * transfer.dtype.bytes() as i64;
            (bytes > 0 && bytes < LINE_BYTES).then(|| -Index::from(register).modulo(LINE_BYTES / bytes))
        });
        let wanted: Vec<Index> = starts_line.chain(transfer.inside_at(0)).collect();
        let body = only_if(self.builder.all_hold(&wanted), vec![Stmt::Prefetch(self.address(&transfer, 0))]);
        self.emit_unrolled(&transfer.loops(), body);
    }

    /// Indices that are at least 0 in just one of the threads, and of the blocks, that hold an element.
    pub fn owner(&mut self, offset: &Index, is_global: bool) -> Vec<Index> {
        let mut conditions = vec![self.builder.leader(&self.builder.digits_in(offset), self.shared.threads)];
        let repeated = self.shared.coordinates.iter().filter(|&&axis| is_global && !offset.mentions(axis));
        conditions.extend(repeated.map(|&axis| -Index::from(axis)));
        conditions
    }

    pub fn store(&mut self, store: &Store) {
        let value = self.value(store.value, None);
        let (place, data) = self.locate(store.tensor, &store.offset, None, true);
        let inside = self.inside(&self.fusion().terms.free_in(std::slice::from_ref(&store.offset)), None);
        let owner = self.owner(place.indices().0, matches!(place, Place::Global { .. }));
        let dtype = self.fusion().tensor(store.tensor).dtype;
        let transfer = self.plan_transfer(place, (&store.offset, None), dtype, inside, &data);
        let name = format!("{}_out", self.fusion().tensor(store.tensor).name);
        let out = self.builder.var(&name, transfer_type(dtype), Some(transfer.width / transfer.per_register()));

        let builder = &*self.builder;
        let write = |first: u64, count: u64| {
            let per_register = transfer.per_register().min(count);
            let mut body = vec![Stmt::Declare(out, None)];
            body.extend((0..count / per_register).map(|register| {
                let start = transfer.element(first + register * per_register);
                let packed = value.pack(builder, dtype, transfer.along, &start, per_register as i64);
                Stmt::Set(builder.registers(out, &(register as i64).into()), packed)
            }));
            let from = builder.registers(out, &0.into());
            body.push(self.note(&transfer, first));
            body.push(Stmt::Store { to: self.address(&transfer, first), from, bytes: (count * dtype.bytes()) as u32 });
            body
        };
        let body = self.guarded(&transfer, write(0, transfer.width), || {
            let single = |number| Stmt::If {
                condition: builder.all_hold(&transfer.inside_at(number)),
                then: write(number, 1),
                otherwise: Vec::new(),
            };
            (0..transfer.width).map(single).collect()
        });
        let stores = only_if(builder.all_hold(&owner), builder.unrolled(&transfer.loops(), body));
        self.emit(stores);
    }
}
