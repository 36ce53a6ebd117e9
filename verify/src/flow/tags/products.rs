//! Tags in matrix instructions.

use super::shared::agree;
use super::{Claim, Follower};
use crate::flow::footprint::Shape;
use crate::flow::lanes::LANES;
use crate::flow::moves::{Cell, Move};
use crate::flow::tag::{Column, Tag};
use crate::flow::verdict::Failure;
use superopt_ir::thread::Stmt;

/// The bytes of each line that a matrix instruction contracts.
const DEPTH_BYTES: usize = 32;

/// The rows of a left operand or the columns of a right one, each of `DEPTH` elements.
type Lines<const DEPTH: usize> = Vec<[Tag; DEPTH]>;

impl<'a, 'k> Follower<'a, 'k> {
    /// For each warp, or for each warpgroup if it is the right one, a `wgmma` operand in shared memory.
    fn shared_operand<const DEPTH: usize>(&mut self, step: &Move<'k>, operand: u8, lines: usize) -> Vec<Lines<DEPTH>> {
        let warps = if operand == 1 { 4 } else { 1 };
        let mut seen = vec![vec![[None; DEPTH]; lines]; self.threads().div_ceil(LANES * warps)];
        self.each_arriving((step.site.0, step.site.1, operand), |tags, read, (run, byte), tag| {
            let transposed = matches!(read.shape, Shape::Operand { matrix, .. } if matrix.transposed);
            let (line, k) = if transposed { (byte / 2, run % 8) } else { (run % 8, byte * DEPTH / DEPTH_BYTES) };
            let element = &mut seen[read.warp as usize / warps][run / 16 * 8 + line][run / 8 % 2 * DEPTH / 2 + k];
            agree(tags, element, tag, step.stmt, read.thread(run));
        });
        let finish = |lines: Vec<[Option<Tag>; DEPTH]>| {
            lines.into_iter().map(|line| line.map(|tag| tag.unwrap_or(Tag::Padding))).collect()
        };
        seen.into_iter().map(finish).collect()
    }

    /// A warp's operand in registers. Lane 4i + j holds word j of line i of each matrix of 16-byte lines.
    fn fragments<const DEPTH: usize>(
        &mut self,
        stmt: &'k Stmt,
        columns: &[Option<Column>],
        warp: usize,
    ) -> Lines<DEPTH> {
        let grain = self.grain();
        let groups = columns.len() * grain / 8;
        let mut lines = vec![[Tag::Free; DEPTH]; 8 * groups];
        for (at, column) in columns.iter().enumerate().filter_map(|(at, column)| Some((at * grain, column.as_ref()?))) {
            let word = at / 4;
            for (lane, thread) in (warp * LANES..).take(LANES).enumerate() {
                let byte = word / groups * 16 + lane % 4 * 4 + at % 4;
                let element = &mut lines[word % groups * 8 + lane / 4][byte * DEPTH / DEPTH_BYTES];
                *element = self.tags.join(*element, column[thread], stmt, thread);
            }
        }
        lines
    }

    pub(super) fn multiply<const DEPTH: usize>(&mut self, step: &'a Move<'k>, sum: &[Cell], operands: [&[Cell]; 2]) {
        let (stmt, threads) = (step.stmt, self.threads());
        let is_contracted = self.paths.moves.cells[sum[0]].total == Some(self.axis);
        let columns = operands.map(|cells| self.read_all(cells));
        let shared = [(0, 16), (1, 2 * sum.len())]
            .map(|(at, lines)| operands[at].is_empty().then(|| self.shared_operand::<DEPTH>(step, at as u8, lines)));
        let label = self.claim(step);
        let mut results = vec![vec![Tag::Free; threads]; sum.len()];
        for warp in (0..threads / LANES).filter(|warp| step.context.threads[warp * LANES]) {
            let first = warp * LANES;
            let [left, right] = [(0, warp), (1, warp / 4)].map(|(at, holder): (usize, usize)| match &shared[at] {
                Some(operand) => operand[holder].clone(),
                None => self.fragments(stmt, &columns[at], warp),
            });
            if is_contracted {
                self.contract(stmt, first, [&left, &right], label.as_ref());
                continue;
            }
            let [rows, columns] = [left, right].map(|lines| {
                let whole = |(line, tags): (usize, &[Tag; DEPTH])| {
                    let tag =
                        tags.iter().fold(Tag::Free, |all, &tag| self.tags.join(all, tag, stmt, first + line % 8 * 4));
                    self.forbid_clash(tag, stmt);
                    if tag == Tag::Padding { Tag::Free } else { tag }
                };
                lines.iter().enumerate().map(whole).collect::<Vec<Tag>>()
            });
            for (register, result) in results.iter_mut().enumerate() {
                for lane in 0..LANES {
                    let (row, column) =
                        (register / 2 % 2 * 8 + lane / 4, register / 4 * 8 + lane % 4 * 2 + register % 2);
                    result[first + lane] = self.tags.join(rows[row], columns[column], stmt, first + lane);
                }
            }
        }
        for (&cell, result) in sum.iter().zip(results).filter(|(_, result)| result.iter().any(|tag| *tag != Tag::Free))
        {
            self.write(step, cell, result.into());
        }
    }

    /// All elements at one position of the contraction have one coordinate, in both operands and in the label.
    fn contract<const DEPTH: usize>(
        &mut self,
        stmt: &'k Stmt,
        first_thread: usize,
        operands: [&Lines<DEPTH>; 2],
        label: Option<&Claim>,
    ) {
        for k in 0..DEPTH {
            let [left, right] = operands.map(|lines| lines.iter().map(move |line| line[k]));
            if left.clone().all(|tag| tag == Tag::Padding) || right.clone().all(|tag| tag == Tag::Padding) {
                continue;
            }
            let mut all = label.map_or(Tag::Padding, |label| label.at(first_thread, k * DEPTH_BYTES / DEPTH));
            for (line, tag) in left.enumerate().chain(right.enumerate()) {
                let (thread, axis) = (first_thread + line % 8 * 4 + k * 8 / DEPTH % 4, self.axis);
                all = self.tags.join(all, tag, stmt, thread);
                if tag == Tag::Free {
                    let cause =
                        || format!("an operand of thread {thread} has no coordinate along the contracted axis {axis}");
                    self.fail(|_| Failure { is_refuted: false, cause: cause(), stmt: Some(stmt) });
                }
            }
            self.forbid_clash(all, stmt);
        }
    }
}
