//! The matrix instructions, as a table. Families and the cost model take their shapes from here.
//! An engine has one row for each type.
//!
//! All of them lay a warp's fragments out alike: rows across groups of four lanes, and columns and the contracted axis
//! in words within a group.

use crate::dtype::DType;
use crate::family::Engine;
use crate::target::Arch;

#[derive(Clone, Copy, Debug)]
pub struct Matrix {
    pub engine: Engine,
    /// The first architecture that has it.
    pub since: Arch,
    /// The types of its operands. It sums in f32, or in i32.
    pub operands: &'static [DType],
    /// That issue it together, each for `rows` rows.
    pub warps: u64,
    pub rows: u64,
    /// The least columns, of which any other number is a multiple.
    pub columns: u64,
    /// Elements of the contracted axis.
    pub depth: u64,
    /// It finds its right operand, and a plain left one, in shared memory, and runs beside the threads' own work.
    pub is_asynchronous: bool,
}

const HALVES: &[DType] = &[DType::F16, DType::Bf16];

const INTEGERS: &[DType] = &[DType::I8, DType::U8];
const BYTES: &[DType] = &[DType::I8, DType::U8, DType::F8e4m3, DType::F8e5m2];

/// Tensor cores add products of 8-bit floats with 14 bits. At most so many go into one sum before it is added in f32.
pub const MOST_COARSE_TERMS: u64 = 256;
/// The columns of such a sum that a warp holds at a time.
pub const MOST_COARSE_COLUMNS: u64 = 128;

#[rustfmt::skip]
pub const MATRIX: [Matrix; 4] = [
    Matrix { engine: Engine::Mma,   since: Arch::Sm80,  operands: HALVES,   warps: 1, rows: 16, columns: 8, depth: 16, is_asynchronous: false },
    Matrix { engine: Engine::Mma,   since: Arch::Sm80,  operands: INTEGERS, warps: 1, rows: 16, columns: 8, depth: 32, is_asynchronous: false },
    Matrix { engine: Engine::Wgmma, since: Arch::Sm90a, operands: HALVES,   warps: 4, rows: 16, columns: 8, depth: 16, is_asynchronous: true },
    Matrix { engine: Engine::Wgmma, since: Arch::Sm90a, operands: BYTES,    warps: 4, rows: 16, columns: 8, depth: 32, is_asynchronous: true },
];

impl Matrix {
    pub fn operand_bytes(&self) -> u64 {
        self.operands[0].bytes()
    }

    /// Of one warp, at the least columns. One on bytes counts half, as it takes half the time.
    pub fn flops(&self) -> u64 {
        self.operand_bytes() * self.rows * self.columns * self.depth
    }
}

impl Engine {
    pub fn name(self) -> &'static str {
        match self {
            Self::Fma => "fma",
            Self::Mma => "mma",
            Self::Wgmma => "wgmma",
        }
    }

    /// Plain arithmetic, and then each engine that the architecture has an instruction for, oldest first.
    pub fn of(arch: Arch) -> Vec<Engine> {
        let mut all = vec![Engine::Fma];
        for row in MATRIX.iter().filter(|row| row.since <= arch) {
            if !all.contains(&row.engine) {
                all.push(row.engine);
            }
        }
        all
    }

    /// The engine's instruction for operands of this type. Those of f32 are cut into pieces of bf16.
    pub fn instruction(self, dtype: DType) -> Option<&'static Matrix> {
        let dtype = if dtype == DType::F32 { DType::Bf16 } else { dtype };
        MATRIX.iter().find(|row| row.engine == self && row.operands.contains(&dtype))
    }

    pub fn is_asynchronous(self) -> bool {
        MATRIX.iter().any(|row| row.engine == self && row.is_asynchronous)
    }
}
