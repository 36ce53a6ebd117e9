//! Moves whole 8×8 matrices between shared memory and the registers of tensor-core fragments.

use super::builder::{Role, only_if};
use super::note::Meaning;
use super::ring::Window;
use super::scope::Emitter;
use super::strips::Strip;
use super::value::{Array, Value};
use superopt_ir::family::Digit;
use superopt_ir::fusion::Store;
use superopt_ir::index::{Axis, Index};
use superopt_ir::term::TermId;
use superopt_ir::thread::{Stmt, Ty};
use superopt_ir::tile::{RingSource, Sink, Statement, View};

/// A staged store leaves in boxes of 16 rows of this many columns, which is one swizzled row of 16-bit elements.
pub const BOX_COLUMNS: u64 = 64;

impl Emitter<'_, '_> {
    /// The row of a matrix that this lane addresses, and which of `count` matrices that is.
    fn matrix_row(&mut self, count: u64) -> (Index, Index) {
        let row = self.builder.digit(Digit { stride: 1, size: 8 });
        (row.into(), self.builder.digit(Digit { stride: 8, size: count }).into())
    }

    /// Loads a staged 16-bit read by `ldmatrix`, if one of its axes lies across groups of lanes and the other in pairs.
    pub fn load_fragments(&mut self, read: TermId, view: View) -> Option<Value> {
        let (window, base) = self.in_ring(read, false)?;
        let dtype = self.fusion().tensor(window.source.tensor).dtype;
        let axes = [window.axes[0], window.rows().next()?.0];
        let across = axes.into_iter().find(|&axis| self.lanes(axis, view) == Digit { stride: 4, size: 8 })?;
        let paired = axes.into_iter().find(|&axis| axis != across && self.layout(axis).tiling.vector == 2)?;
        let is_single = view == Some(across) || self.layout(across).tiling.vector == 1;
        if !(dtype.is_half() && is_single && self.lanes(paired, view) == Digit { stride: 1, size: 4 }) {
            return None;
        }
        let ([group, _], [pair, place]) = (self.registers_of(across), self.registers_of(paired));
        // A left operand wants the matrices of rows 0..8 and 8..16 next to each other.
        let stacked = if view.is_none() && group.extent.is_multiple_of(2) { 2 } else { 1 };
        let matrices = group.extent * pair.extent;
        let count = 1 << matrices.trailing_zeros().min(2);
        let turn = self.builder.axis("turn", matrices / count, Role::Register);
        let (row, which) = self.matrix_row(count);
        let digits =
            (Index::from(turn) * count as i64 + which).unflatten(&[group.extent / stacked, pair.extent, stacked]);
        let across_start = self.warp_start(across) + (digits[0].clone() * stacked as i64 + digits[2].clone()) * 8;
        let paired_start = self.warp_start(paired) + digits[1].clone() * 8;
        let transposed = window.axes[0] == across;
        let (row, column) =
            if transposed { (paired_start + row, across_start) } else { (across_start + row, paired_start) };
        // Any further axis of the rows is spread over warps alone.
        let row = window.rows().skip(1).fold(row, |row, (axis, rows)| row + self.warp_start(axis) * rows);

        let var = self.builder.var(&self.hint(read), Ty::Word, Some(matrices));
        let into = self.builder.registers(var, &(Index::from(turn) * count as i64));
        let row = window.panels.address(self.builder, &base, &row, &(column * 2));
        self.emit([Stmt::Declare(var, None)]);
        self.emit_unrolled(&[turn], vec![Stmt::LoadMatrix { into, row, count: count as u32, transposed }]);
        let group = Index::from(group);
        let matrix = (group.floor_div(stacked as i64) * pair.extent as i64 + pair) * stacked as i64
            + group.modulo(stacked as i64);
        Some(Value::Packed { array: Array::new(var, matrix * 2 + place), dtype, per_word: 2, ty: Ty::F32 })
    }

    /// Stores a 16-bit tile through `stmatrix` and TMA. Each warp fills two buffers of its own in turn.
    pub fn store_staged(&mut self, store: &Store) {
        let value = self.value(store.value, None);
        let dtype = self.fusion().tensor(store.tensor).dtype;
        let rows = self.context.dots[0].rows;
        let tile = |axis: Axis| match store.offset.stride(axis) {
            Some(1) => BOX_COLUMNS,
            _ if axis == rows => 16,
            _ => 1,
        };
        let window =
            Window::new(self.fusion(), RingSource::at(self.fusion(), store.tensor, &store.offset), tile, |_| true);
        let columns = window.axes[0];
        let ([row_group, _], [column_group, place]) = (self.registers_of(rows), self.registers_of(columns));
        let map = window.map(self.builder, true);
        let warp = self.builder.digit(Digit { stride: 32, size: self.shared.threads / 32 });
        let lane = self.builder.digit(Digit { stride: 1, size: 32 });
        let (row, which) = self.matrix_row(4);
        let down = self.builder.axis("down", row_group.extent / 2, Role::Register);
        let across = self.builder.axis("across", column_group.extent * 8 / BOX_COLUMNS, Role::Register);
        let turn = self.builder.axis("turn", BOX_COLUMNS / 16, Role::Register);
        let out = self.builder.var(&format!("{}_out", self.fusion().tensor(store.tensor).name), Ty::Word, Some(4));
        let start = Vec::from_iter(window.axes.iter().map(|&axis| self.tile_start(axis) + self.warp_start(axis)));
        let mut corner = window.position(&start, &0.into(), Index::from(across) * BOX_COLUMNS as i64);
        corner[1] = corner[1].clone() + Index::from(down) * 16;
        let repeated = self.shared.coordinates.iter().filter(|&&axis| corner.iter().all(|at| !at.mentions(axis)));
        let owner: Vec<Index> = repeated.map(|&axis| -Index::from(axis)).collect();

        let label = self.label((&window.axes, None), &[row_group, column_group], place).with(place, &0.into());

        let strip = self.scope().strip;
        let builder = &*self.builder;
        let phase = &self.context.phase;
        let staged = Vec::from_iter(phase.statements().filter_map(|statement| match *statement {
            Statement::Store { store, to: Sink::Staged } => Some(&phase.stores[store]),
            _ => None,
        }));
        // In strips, the stores take turns.
        let (turn_of_store, turns) = strip.map_or((0, 1), |Strip { number, count }| {
            let earlier = staged.iter().take_while(|&&other| other != store).count();
            (number * staged.len() as u64 + earlier as u64, count * staged.len() as u64)
        });
        let are_alike = staged.iter().all(|own| own.offset.stride(columns) == Some(1));
        let alternates = are_alike && (turns * down.extent * across.extent).is_multiple_of(2);
        let number =
            ((Index::from(down) + (turn_of_store * down.extent) as i64) * across.extent as i64 + across).modulo(2);
        let base = (Index::from(warp) * 2 + number) * window.panels.bytes() as i64 + self.shared.staging as i64;
        let mut fill = vec![Stmt::Declare(out, None)];
        fill.extend((0..4).flat_map(|matrix| {
            let row = Index::from(down) * 2 + matrix % 2;
            let column = Index::from(across) * 8 + Index::from(turn) * 2 + matrix / 2;
            let word =
                value.with(row_group, &row).with(column_group, &column).pack(builder, dtype, place, &0.into(), 2);
            let label = label.with(row_group, &row).with(column_group, &column).note(builder, dtype.bytes());
            [label, Stmt::Set(builder.registers(out, &matrix.into()), word)]
        }));
        let byte = (Index::from(turn) * 2 + which.floor_div(2)) * 16;
        let row = window.panels.address(builder, &base, &(which.modulo(2) * 8 + row), &byte);
        fill.push(Stmt::StoreMatrix { row, from: builder.registers(out, &0.into()), count: 4 });

        let first_lane = |statements| only_if(builder.all_hold(&[-Index::from(lane)]), statements);
        let note = Meaning::in_window(&window, &corner).note(builder, dtype.bytes());
        let coordinates = corner.iter().map(|at| builder.narrow(at)).collect();
        let body = [
            first_lane(vec![Stmt::TmaStoreWait(u32::from(alternates))]),
            vec![Stmt::SyncWarp],
            builder.unrolled(&[turn], fill),
            vec![Stmt::AsyncFence, Stmt::SyncWarp],
            first_lane(vec![note, Stmt::TmaStore { map, coordinates, from: builder.narrow(&base) }]),
        ];
        let stores = only_if(builder.all_hold(&owner), builder.unrolled(&[down, across], body.concat()));
        self.emit(stores);
    }
}

/// The shared memory that staged stores need.
pub fn staging_bytes(threads: u64) -> u64 {
    threads / 32 * 2 * 16 * BOX_COLUMNS * 2
}
