//! Scans along a tile. Each vector is combined in its thread, then across the lanes, then with the state so far.

use super::builder::{Builder, Role, position, volume};
use super::note::NO_VECTOR;
use super::scope::Emitter;
use super::value::{Array, Value, register_type};
use superopt_ir::dtype::Kind;
use superopt_ir::index::{Axis, Index};
use superopt_ir::scalar::Func;
use superopt_ir::scan::{Combine, Scan};
use superopt_ir::term::TermId;
use superopt_ir::thread::{Note, Stmt};

/// The registers of a scan's state, one for each component.
pub type Tuple = Vec<Array>;

fn values(tuple: &Tuple) -> Vec<Value> {
    tuple.iter().map(Value::from).collect()
}

fn chosen(condition: &Value, then: &[Value], otherwise: &[Value]) -> Vec<Value> {
    let choose = |(a, b): (&Value, &Value)| Value::Apply(Func::Select, vec![condition.clone(), a.clone(), b.clone()]);
    then.iter().zip(otherwise).map(choose).collect()
}

/// Goes from last to first, since the values may be made from the tuple's earlier components.
fn assign(builder: &Builder, tuple: &[Array], values: &[Value]) -> Vec<Stmt> {
    let set = |(to, value): (&Array, &Value)| Stmt::Set(builder.registers(to.var, &to.slot), value.expr(builder));
    tuple.iter().zip(values).rev().map(set).collect()
}

impl<'f> Emitter<'_, 'f> {
    fn scan_of(&self, term: TermId) -> (&'f Scan, Kind) {
        let terms = &self.fusion().terms;
        (terms.as_scan(term).expect("a valid tile program scans only scans"), terms.kind(term))
    }

    fn combined(&self, scan: &Scan, earlier: &[Value], later: &[Value]) -> Vec<Value> {
        scan.combine.apply(earlier, later, |func, args| self.apply(func, args.to_vec()))
    }

    /// The register axes of the lines that a thread scans side by side.
    fn lines(&self, term: TermId) -> Vec<Axis> {
        let binder = self.scan_of(term).0.binder;
        self.register_axes(&Vec::from_iter(self.free(term).iter().copied().filter(|&axis| axis != binder)), None)
    }

    /// Declares a state for each value of `axes` in `body`.
    fn tuple(&mut self, (name, term): (&str, TermId), axes: &[Axis], initial: &[Value], body: &mut Vec<Stmt>) -> Tuple {
        let (scan, kind) = self.scan_of(term);
        let declare = |value: &Value| {
            let var = self.builder.var(name, register_type(kind), Some(volume(axes)));
            body.extend([
                Stmt::Declare(var, Some(value.expr(self.builder))),
                Stmt::Note(Note::Total(var, scan.binder)),
            ]);
            Array::new(var, position(axes))
        };
        initial.iter().map(declare).collect()
    }

    fn identity(&self, term: TermId) -> Vec<Value> {
        let (scan, kind) = self.scan_of(term);
        scan.combine.identity(kind).into_iter().map(Value::Const).collect()
    }

    pub fn start_scan(&mut self, term: TermId) {
        let mut body = Vec::new();
        let carry = self.tuple(("carry", term), &self.lines(term), &self.identity(term), &mut body);
        self.emit(body);
        self.scope().carries.insert(term, carry);
    }

    pub fn scan(&mut self, term: TermId) {
        let (scan, kind) = self.scan_of(term);
        let carry = self.context.scopes.iter().rev().find_map(|scope| scope.carries.get(&term));
        let carry = carry.expect("a valid tile program starts each scan first").clone();
        let inside = self.inside(&[scan.binder], None);
        let keep = |(&element, identity)| {
            let value = self.value(element, None).masked(&inside, identity);
            let axes = self.builder.register_axes(value.indices());
            let array = self.declare("element", register_type(kind), &axes, None);
            let label = self.summands((element, None), scan.binder, &axes, NO_VECTOR).note(self.builder, 4);
            self.emit_unrolled(
                &axes,
                [vec![label], assign(self.builder, std::slice::from_ref(&array), &[value])].concat(),
            );
            array
        };
        let elements: Tuple = scan.elements.iter().zip(scan.combine.identity(kind)).map(keep).collect();
        let result =
            self.declare(&self.hint(term), register_type(kind), &self.register_axes(self.free(term), None), None);

        let [repeat, place] = self.registers_of(scan.binder);
        let turned =
            |axis: Axis, step: Index| if scan.reversed { Index::from(axis.extent as i64 - 1) - step } else { step };
        let in_turn = |array: &Array, step: Index| {
            let slot = array.slot.with(repeat, &turned(repeat, repeat.into())).with(place, &turned(place, step));
            array.at(slot)
        };
        let element = |step: Index| Vec::from_iter(elements.iter().map(|own| Value::Array(in_turn(own, step.clone()))));

        let mut body = Vec::new();
        let total = self.tuple(("total", term), &[], &element(0.into()), &mut body);
        if place.extent > 1 {
            let further = self.builder.axis("further", place.extent - 1, Role::Register);
            let longer = self.combined(scan, &values(&total), &element(Index::from(further) + 1));
            body.extend(self.builder.unrolled(&[further], assign(self.builder, &total, &longer)));
        }
        let start = match self.scan_lanes(term, &total, &mut body) {
            Some(prefix) => self.combined(scan, &values(&carry), &values(&prefix)),
            None => values(&carry),
        };
        let running = self.tuple(("running", term), &[], &start, &mut body);
        let (own, last) = ([in_turn(&result, place.into())], running.len() - 1);
        let mut next = self.combined(scan, &values(&running), &element(place.into()));
        let given =
            if scan.exclusive { (&running[last]).into() } else { std::mem::replace(&mut next[last], (&own[0]).into()) };
        let steps = [assign(self.builder, &own, &[given]), assign(self.builder, &running, &next)].concat();
        body.extend(self.builder.unrolled(&[place], steps));
        body.extend(assign(self.builder, &carry, &self.combined(scan, &values(&carry), &values(&total))));
        self.emit_unrolled(&[vec![repeat], self.lines(term)].concat(), body);
        self.define(term, None, Value::Array(result));
    }

    /// Makes each lane's total that of all lanes, and gives that of the lanes before it, if there are several.
    fn scan_lanes(&mut self, term: TermId, total: &Tuple, body: &mut Vec<Stmt>) -> Option<Tuple> {
        let (scan, kind) = self.scan_of(term);
        let lanes = Some(self.lanes(scan.binder, None)).filter(|lanes| lanes.size > 1)?;
        let lane = Index::from(self.builder.digit(lanes));
        let prefix = self.tuple(("prefix", term), &[], &self.identity(term), body);
        for bit in 0..lanes.size.ilog2() {
            let shuffle = |own: &Array| {
                let (into, value) =
                    (self.builder.var("other", register_type(kind), None), Value::from(own).expr(self.builder));
                body.push(Stmt::ShuffleXor { into, value, mask: (lanes.stride << bit) as u32 });
                Value::Scalar(into)
            };
            let (other, own) = (Vec::from_iter(total.iter().map(shuffle)), values(total));
            let is_set = lane.floor_div(1 << bit).modulo(2);
            let is_later = Value::Test(vec![if scan.reversed { -is_set } else { is_set - 1 }]);
            let longer = chosen(&is_later, &self.combined(scan, &other, &values(&prefix)), &values(&prefix));
            let both = match scan.combine {
                Combine::Linear => {
                    self.combined(scan, &chosen(&is_later, &other, &own), &chosen(&is_later, &own, &other))
                }
                Combine::Monoid(_) | Combine::LogSumExp => self.combined(scan, &own, &other),
            };
            body.extend([assign(self.builder, &prefix, &longer), assign(self.builder, total, &both)].concat());
        }
        Some(prefix)
    }
}
