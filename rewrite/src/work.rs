//! How much arithmetic and traffic a term stands for, once it is cut into definitions.

use crate::digits::Dependence;
use superopt_ir::dtype::DType;
use superopt_ir::fusion::Product;
use superopt_ir::program::{Definition, Program};
use superopt_ir::scalar::Func;
use superopt_ir::term::{Term, TermId, Terms};

/// In multiply-adds on tensor cores: one pointwise operation, one of a product of f32, and reading or writing an element.
pub(crate) const POINTWISE: f64 = 16.0;
const WIDE_PRODUCT: f64 = 8.0;
pub(crate) const MOVED: f64 = 128.0;
/// Other values often stay on chip. A scan of sums never does, and moves in f32.
const MOVES_OF_A_STATE: f64 = 12.0;

#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    /// Multiply-adds of matrix products.
    pub products: f64,
    /// Any other operations.
    pub pointwise: f64,
    /// Values that are neither inputs nor outputs, if each definition were stored.
    pub intermediate: f64,
}

/// In multiply-adds on tensor cores.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Price {
    pub arithmetic: f64,
    pub traffic: f64,
}

pub(crate) fn rate(dtype: Option<DType>) -> f64 {
    if dtype.is_some_and(DType::is_half) { 1.0 } else { WIDE_PRODUCT }
}

/// The operations that a term takes itself, and the type if they are those of a product.
fn operations(terms: &Terms, dependence: &mut Dependence, term: TermId) -> (f64, Option<DType>) {
    let values = dependence.of(terms, term).volume();
    let is_fit = |&arg: &TermId| matches!(terms[arg], Term::Map(Func::Fit(_), _));
    match &terms[term] {
        Term::Reduce(_, axis, _) => (values * axis.extent as f64, Product::of(terms, term).map(|own| own.dtype)),
        Term::Map(_, args) if !is_fit(&term) && !args.iter().all(is_fit) => (values, None),
        Term::Scan(_) => (values, None),
        _ => (0.0, None),
    }
}

impl Work {
    pub fn of(program: &Program) -> Work {
        let (mut work, mut dependence) = (Work::default(), Dependence::default());
        for Definition { tensor, body, .. } in &program.definitions {
            for part in program.terms.reachable([*body]) {
                let (count, dtype) = operations(&program.terms, &mut dependence, part);
                *if dtype.is_some() { &mut work.products } else { &mut work.pointwise } += count;
            }
            if !program.outputs.contains(tensor) {
                work.intermediate += program.tensor(*tensor).elements() as f64;
            }
        }
        work
    }
}

impl Price {
    /// Of computing a body, without writing it.
    pub fn of(program: &Program, terms: &Terms, dependence: &mut Dependence, body: TermId) -> Price {
        let mut price = Price::default();
        for part in terms.reachable([body]) {
            let (count, dtype) = operations(terms, dependence, part);
            price.arithmetic += count * if dtype.is_some() { rate(dtype) } else { POINTWISE };
            let values = dependence.of(terms, part).volume();
            let is_sum = |term: TermId| matches!(terms[term], Term::Reduce(..));
            let moved = match &terms[part] {
                Term::Read(tensor, ..) => values.min(program.tensor(*tensor).elements() as f64),
                _ if part == body => 0.0,
                Term::Scan(scan) if terms.reachable(scan.elements.clone()).into_iter().any(is_sum) => {
                    MOVES_OF_A_STATE * values
                }
                Term::Reduce(..) | Term::Scan(_) => 2.0 * values,
                Term::Map(Func::Fit(_), args) if matches!(terms[args[0]], Term::Map(..)) => 2.0 * values,
                _ => 0.0,
            };
            price.traffic += MOVED * moved;
        }
        price
    }

    pub fn of_definition(program: &Program, dependence: &mut Dependence, definition: &Definition) -> Price {
        let traffic = MOVED * program.tensor(definition.tensor).elements() as f64;
        Price::of(program, &program.terms, dependence, definition.body).plus(Price { arithmetic: 0.0, traffic }, 1.0)
    }

    pub fn of_program(program: &Program) -> f64 {
        let dependence = &mut Dependence::default();
        program.definitions.iter().map(|definition| Price::of_definition(program, dependence, definition).total()).sum()
    }

    pub fn plus(self, other: Price, times: f64) -> Price {
        Price { arithmetic: self.arithmetic + times * other.arithmetic, traffic: self.traffic + times * other.traffic }
    }

    pub fn total(self) -> f64 {
        self.arithmetic + self.traffic
    }
}
