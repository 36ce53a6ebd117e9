//! Derives a phase's loops from its stores. Each term is evaluated once, in the outermost loop that it can be in.

use rustc_hash::{FxHashMap, FxHashSet};
use superopt_ir::family::{Dot, Engine, Schedule};
use superopt_ir::fusion::{Fusion, Store};
use superopt_ir::index::Axis;
use superopt_ir::masks;
use superopt_ir::passes::{Reduction, reductions};
use superopt_ir::term::{TensorId, Term, TermId};
use superopt_ir::tile::{Pass, Phase, RingSource, Role, Side, Sink, Source, Statement, Tile, Total, View};

/// What decides the form of a phase, beside its stores.
#[derive(Clone)]
pub struct Setting<'a> {
    pub role: Role,
    pub engine: Engine,
    pub dots: &'a [Dot],
    /// The reads of each ring.
    pub rings: Vec<&'a [TermId]>,
    /// The tensors that earlier phases left in shared memory.
    pub on_chip: &'a [TensorId],
    pub looped: &'a [Axis],
    /// The totals that a later phase finishes, and those that this one gets merged.
    pub partial: &'a [TermId],
    pub merged: &'a [TermId],
    /// Its stores take the place of the rings in shared memory.
    pub overwrites_rings: bool,
    /// The block goes on to another tile, on which the producers should start as early as they can.
    pub is_persistent: bool,
    /// The producers wait for every stage to come back before they exit.
    pub is_drained: bool,
}

impl<'a> Setting<'a> {
    /// With no dots, rings or loops.
    pub fn new(role: Role) -> Self {
        Setting {
            role,
            engine: Engine::Fma,
            dots: &[],
            rings: Vec::new(),
            on_chip: &[],
            looped: &[],
            partial: &[],
            merged: &[],
            overwrites_rings: false,
            is_persistent: false,
            is_drained: false,
        }
    }

    pub fn scheduled<S>(self, schedule: &'a Schedule<S>) -> Self {
        let rings = schedule.rings.iter().map(|ring| &ring.reads[..]).collect();
        Setting { engine: schedule.engine, dots: &schedule.dots, rings, ..self }
    }

    fn ring_of(&self, read: TermId) -> Option<usize> {
        self.rings.iter().position(|reads| reads.contains(&read))
    }
}

/// The body of a loop, or of the phase.
#[derive(Default)]
struct Body {
    along: Option<Axis>,
    statements: Vec<Statement>,
    made: FxHashSet<Tile>,
}

struct Builder<'a> {
    fusion: &'a Fusion,
    setting: &'a Setting<'a>,
    reductions: Vec<Reduction>,
    uses: FxHashMap<TermId, u32>,
    /// The terms that are needed outside any view.
    unviewed: FxHashSet<TermId>,
    passes: Vec<Pass>,
    /// The stores that wait for a pass of partial totals to take them into its loop, each with that loop's axis.
    riders: Vec<(Axis, TermId, Statement)>,
    open: Vec<Body>,
}

pub fn build(fusion: &Fusion, setting: &Setting, stores: Vec<Store>, sink: impl Fn(&Store) -> Sink) -> Phase {
    let mut builder = Builder::new(fusion, setting, &stores);
    let loops_of = |store: &Store| builder.looped(&fusion.terms.free_in(std::slice::from_ref(&store.offset)));
    let loops: Vec<Vec<Axis>> = stores.iter().map(loops_of).collect();
    let is_outermost = |term: &&TermId| builder.looped(fusion.terms.free(**term)).is_empty();
    let shared_loop =
        Vec::from_iter(setting.partial.iter().find(is_outermost).and_then(|&own| fusion.terms[own].binder()));
    let rides = |nest: &Vec<Axis>| !nest.is_empty() && *nest == shared_loop;
    for (at, store) in stores.iter().enumerate().filter(|&(at, _)| rides(&loops[at])) {
        builder.riders.push((shared_loop[0], store.value, Statement::Store { store: at, to: sink(store) }));
    }
    let releases_first = setting.is_persistent && loops.iter().all(Vec::is_empty);
    if setting.overwrites_rings || releases_first {
        let outside = stores.iter().zip(&loops).filter(|(_, loops)| loops.is_empty());
        outside.for_each(|(store, _)| builder.evaluate(store.value, None));
    }
    builder.extend(setting.overwrites_rings.then_some(Statement::Barrier));
    builder.release_if(releases_first);
    for (first, nest) in loops.iter().enumerate().filter(|&(at, nest)| !loops[..at].contains(nest) && !rides(nest)) {
        nest.iter().for_each(|&axis| builder.enter(axis));
        for (at, store) in stores.iter().enumerate().skip(first).filter(|&(at, _)| loops[at] == *nest) {
            builder.evaluate(store.value, None);
            builder.extend([Statement::Store { store: at, to: sink(store) }]);
        }
        for _ in nest {
            builder.release_if(true);
            builder.leave(None);
        }
    }
    builder.release_if(!releases_first && (setting.is_persistent || setting.is_drained));
    builder.finish(stores)
}

/// A phase that stores nothing, and leaves some values in registers.
pub fn of_values(fusion: &Fusion, terms: &[TermId]) -> Phase {
    let setting = Setting::new(Role::Bound);
    let mut builder = Builder::new(fusion, &setting, &[]);
    terms.iter().for_each(|&term| builder.evaluate(term, None));
    builder.finish(Vec::new())
}

impl<'a> Builder<'a> {
    fn new(fusion: &'a Fusion, setting: &'a Setting, stores: &[Store]) -> Self {
        let terms = &fusion.terms;
        let roots: Vec<TermId> = stores.iter().map(|store| store.value).collect();
        let mut uses = FxHashMap::default();
        for operand in fusion.needed(stores).into_iter().flat_map(|term| terms[term].operands()).chain(roots.clone()) {
            *uses.entry(operand).or_default() += 1;
        }
        let (mut unviewed, mut stack) = (FxHashSet::default(), roots);
        while let Some(term) = stack.pop() {
            if unviewed.insert(term) {
                match setting.dots.iter().find(|dot| dot.term == term) {
                    Some(dot) => stack.push(dot.left),
                    None => stack.extend(terms[term].operands()),
                }
            }
        }
        let is_main = setting.role == Role::Main;
        let streams = |term, axis| is_main && (setting.looped.contains(&axis) || setting.partial.contains(&term));
        let mut reductions = reductions(fusion, stores, streams);
        if !setting.merged.is_empty() {
            let earlier = terms.reachable(setting.merged.iter().copied());
            reductions.retain(|own| !setting.merged.contains(&own.term));
            unviewed.retain(|term| !earlier.contains(term));
        }
        Builder {
            fusion,
            setting,
            reductions,
            uses,
            unviewed,
            passes: Vec::new(),
            riders: Vec::new(),
            open: vec![Body::default()],
        }
    }

    fn finish(mut self, stores: Vec<Store>) -> Phase {
        let (body, looped) = (self.open.remove(0).statements, self.setting.looped.to_vec());
        let backwards = self.fusion.course(&stores).filter(|course| course.reversed).map(|course| course.axis);
        let phase = Phase { role: self.setting.role, looped, backwards, stores, passes: self.passes, body };
        debug_assert_eq!(phase.validate(self.fusion), Ok(()));
        phase
    }

    fn looped(&self, axes: &[Axis]) -> Vec<Axis> {
        axes.iter().copied().filter(|axis| self.setting.looped.contains(axis)).collect()
    }

    fn body(&mut self) -> &mut Body {
        self.open.last_mut().expect("the phase's own body stays open")
    }

    fn extend(&mut self, statements: impl IntoIterator<Item = Statement>) {
        self.body().statements.extend(statements);
    }

    fn enter(&mut self, axis: Axis) {
        self.open.push(Body { along: Some(axis), ..Body::default() });
    }

    fn leave(&mut self, pass: Option<usize>) {
        let Body { along, statements: body, .. } = self.open.pop().expect("a loop is open");
        self.extend(along.map(|axis| Statement::Loop { axis, pass, body }));
    }

    fn release_if(&mut self, is_due: bool) {
        let holds_stage =
            |own: &Statement| matches!(own, Statement::Take { .. } | Statement::Load { from: Source::Ring(_), .. });
        if is_due && self.body().statements.iter().any(holds_stage) {
            self.extend([Statement::Release]);
        }
    }

    /// The outermost open body in which all of the term's axes have a position.
    fn level(&self, term: TermId) -> usize {
        let free = self.fusion.terms.free(term);
        self.open.iter().rposition(|body| body.along.is_some_and(|axis| free.contains(&axis))).unwrap_or(0)
    }

    /// Runs `work` at the term's level, so that its statements come before the loops that the term does not need.
    fn hoisted(&mut self, term: TermId, work: impl FnOnce(&mut Self)) {
        let inner = self.open.split_off(self.level(term) + 1);
        work(self);
        self.open.extend(inner);
    }

    fn evaluate(&mut self, term: TermId, view: View) {
        let (terms, level) = (&self.fusion.terms, self.level(term));
        let tile = Tile::new(terms, term, view);
        // Inner bodies count too: a streamed max has its running value inside its own loop.
        if self.open[level..].iter().any(|body| body.made.contains(&tile)) {
            return;
        }
        let is_kept = level + 1 < self.open.len() || self.uses.get(&term).is_some_and(|&uses| uses > 1);
        self.hoisted(term, |this| {
            let statement = match &terms[term] {
                _ if this.setting.merged.contains(&term) => Statement::Load { tile, from: Source::Partials },
                _ if let Some(ring) = this.setting.ring_of(term) => Statement::Load { tile, from: Source::Ring(ring) },
                Term::Reduce(..) => return this.pass(tile),
                other => {
                    other.operands().into_iter().for_each(|operand| this.evaluate(operand, tile.view));
                    match other {
                        Term::Read(tensor, ..) => Statement::Load { tile, from: this.source(*tensor) },
                        Term::Scan(scan) => this.start_scan(tile, scan.binder),
                        _ => Statement::Compute { tile, is_kept },
                    }
                }
            };
            this.extend([statement]);
            this.body().made.insert(tile);
        });
    }

    /// Starts a scan before the loop along its axis, if there is one, and gives its step.
    fn start_scan(&mut self, tile: Tile, axis: Axis) -> Statement {
        let outside = self.open.len() - 1 - usize::from(self.setting.looped.contains(&axis));
        self.open[outside].statements.push(Statement::StartScan { term: tile.term });
        Statement::Scan { tile }
    }

    fn source(&self, tensor: TensorId) -> Source {
        if self.setting.on_chip.contains(&tensor) { Source::Shared } else { Source::Global }
    }

    /// The pass that gives a reduction's tile.
    fn pass(&mut self, Tile { term, view }: Tile) {
        let (terms, members) = (&self.fusion.terms, self.companions(term, view));
        let (axis, pass) = (members[0].axis, self.passes.len());
        let is_loop = self.setting.looped.contains(&axis);
        let is_scan = |part: TermId| terms.as_scan(part).is_some_and(|scan| scan.binder == axis);
        let has_scan = || terms.reachable(members.iter().map(|member| member.body)).into_iter().any(is_scan);
        let is_outermost = self.open.len() == 1 && self.setting.partial.contains(&term);
        let riders = Vec::from_iter(self.riders.extract_if(.., |(own, ..)| is_outermost && *own == axis));
        let narrows = is_loop && view.is_none() && !has_scan() && riders.is_empty();
        let dot_of = |own: &Reduction| self.setting.dots.iter().find(|dot| dot.term == own.term).copied();
        let own = Pass {
            axis,
            view,
            totals: members.iter().map(|reduction| Total { reduction: *reduction, dot: dot_of(reduction) }).collect(),
            masks: if narrows { masks::required(terms, &members) } else { Vec::new() },
            limits: if narrows { masks::limits(terms, &members) } else { Vec::new() },
        };
        self.passes.push(own.clone());
        self.extend([Statement::Start { pass }]);
        if is_loop {
            self.enter(axis);
        }
        for (at, total) in own.totals.iter().enumerate().filter(|(_, total)| total.dot.is_none()) {
            self.evaluate(total.reduction.body, view);
            self.extend([Statement::Fold { pass, total: at }]);
            if own.streams_with(total).next().is_some() {
                self.body().made.insert(Tile::new(terms, total.reduction.term, view));
            }
        }
        let rescales =
            is_loop && own.totals.iter().any(|total| total.dot.is_some() && total.reduction.stream.is_some());
        self.extend(rescales.then_some(Statement::Rescale { pass }));
        self.dots(
            pass,
            &Vec::from_iter(own.totals.iter().enumerate().filter_map(|(at, total)| Some((at, total.dot?)))),
        );
        for (_, value, store) in riders {
            self.evaluate(value, None);
            self.extend([store]);
        }
        if is_loop {
            self.leave(Some(pass));
        }
        self.extend([Statement::Finish { pass }]);
        self.body().made.extend(members.iter().map(|member| Tile::new(terms, member.term, view)));
    }

    /// The reductions that share `term`'s pass, each max before its sums.
    fn companions(&self, term: TermId, view: View) -> Vec<Reduction> {
        let terms = &self.fusion.terms;
        let own = self.reductions.iter().find(|r| r.term == term).expect("all the phase's reductions are listed");
        let leader = |r: &Reduction| r.stream.map_or(r.term, |stream| stream.max);
        let made = &self.open[self.open.len() - 1].made;
        // Where partial results are stored in a loop, a sum may need one that its max does not.
        let is_open = |axis: &Axis| self.open.iter().any(|body| body.along == Some(*axis));
        let joins = |other: &&Reduction| {
            (leader(other) == leader(own) && self.looped(terms.free(other.term)).iter().all(is_open))
                || (view.is_none()
                    && self.unviewed.contains(&leader(other))
                    && !made.contains(&Tile { term: leader(other), view })
                    && (other.axis, other.depth) == (own.axis, own.depth)
                    && self.looped(terms.free(other.term)) == self.looped(terms.free(term)))
        };
        self.reductions.iter().filter(joins).copied().collect()
    }

    /// The ring in which the matrix instruction finds an operand, if it needs no help from the threads.
    fn taken_from(&self, dot: &Dot, operand: TermId) -> Option<usize> {
        let tensor = RingSource::of(self.fusion, operand)?.tensor;
        let is_plain = self.setting.engine.is_asynchronous() && self.fusion.tensor(tensor).dtype == dot.dtype;
        self.setting.ring_of(operand).filter(|_| is_plain)
    }

    /// One step of a pass's dots, each with its position among the totals. Equal left operands are packed once.
    fn dots(&mut self, pass: usize, dots: &[(usize, Dot)]) {
        let terms = &self.fusion.terms;
        for (at, &(total, dot)) in dots.iter().enumerate() {
            let is_new = dots[..at].iter().all(|(_, other)| (other.left, other.dtype) != (dot.left, dot.dtype));
            if is_new && self.taken_from(&dot, dot.left).is_none() {
                self.hoisted(dot.left, |this| {
                    this.evaluate(dot.left, None);
                    this.extend([Statement::Pack { pass, total, side: Side::Left }]);
                });
            }
        }
        if !self.setting.engine.is_asynchronous() {
            for &(total, dot) in dots {
                self.evaluate(dot.right, Some(dot.columns));
                self.extend([Statement::Pack { pass, total, side: Side::Right }]);
                self.extend([Statement::Multiply { pass, totals: vec![total] }]);
            }
            return;
        }
        for (dot, side) in dots.iter().flat_map(|(_, dot)| [(dot, Side::Left), (dot, Side::Right)]) {
            let tile = dot.operand(terms, side);
            if let Some(ring) = self.taken_from(dot, tile.term) {
                self.hoisted(tile.term, |this| this.extend([Statement::Take { tile, ring }]));
            }
        }
        let totals: Vec<usize> = dots.iter().map(|&(total, _)| total).collect();
        self.extend((!totals.is_empty()).then_some(Statement::Multiply { pass, totals }));
    }
}
