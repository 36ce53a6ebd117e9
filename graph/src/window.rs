//! Operators over the one to three spatial axes of [N, C, ...] or [C, ...], and the shapes of their results.

use crate::infer::{check_shape, check_steps};
use crate::limits;
use crate::op::named;
use superopt_ir::error::{Result, fail};

named! {
    Pooling { Max = "max", Average = "avg" }
}

named! {
    Interpolation { Nearest = "nearest", Linear = "linear" }
}

named! {
    /// What `pad` puts beyond an edge, other than a constant.
    Border { Reflect = "reflect", Replicate = "replicate", Circular = "circular" }
}

/// How a window moves along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Side {
    pub stride: u64,
    pub padding: u64,
    pub dilation: u64,
}

/// Each list has one entry for each spatial axis.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Windowed {
    Conv {
        sides: Vec<Side>,
        groups: u64,
    },
    /// The gradient of a `Conv` in its input, with `output_padding` more positions at the end.
    ConvTranspose {
        sides: Vec<Side>,
        groups: u64,
        output_padding: Vec<u64>,
    },
    /// With `ceil_mode`, a last window may hang over the padding.
    Pool {
        pooling: Pooling,
        kernel: Vec<u64>,
        sides: Vec<Side>,
        ceil_mode: bool,
        count_include_pad: bool,
    },
    AdaptivePool {
        pooling: Pooling,
        size: Vec<u64>,
    },
    Resize {
        interpolation: Interpolation,
        size: Vec<u64>,
        align_corners: bool,
    },
}

pub(crate) const CONV: [&str; 3] = ["conv1d", "conv2d", "conv3d"];
pub(crate) const CONV_TRANSPOSE: [&str; 3] = ["conv_transpose1d", "conv_transpose2d", "conv_transpose3d"];
pub(crate) const MAX_POOL: [&str; 3] = ["max_pool1d", "max_pool2d", "max_pool3d"];
pub(crate) const AVG_POOL: [&str; 3] = ["avg_pool1d", "avg_pool2d", "avg_pool3d"];
pub(crate) const ADAPTIVE_MAX: [&str; 3] = ["adaptive_max_pool1d", "adaptive_max_pool2d", "adaptive_max_pool3d"];
pub(crate) const ADAPTIVE_AVG: [&str; 3] = ["adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d"];

impl Side {
    /// How many elements a window of this kernel reaches over.
    pub fn span(self, kernel: u64) -> u64 {
        (kernel - 1) * self.dilation + 1
    }

    fn check(self, kernel: u64) -> Result<()> {
        let sizes = [kernel, self.stride, self.dilation];
        if sizes.contains(&0) || sizes.iter().chain([&self.padding]).any(|&size| size > limits::WINDOW) {
            fail!(Shape, "kernel, stride and dilation must be 1 to {0}, and padding 0 to {0}", limits::WINDOW);
        }
        Ok(())
    }

    /// How many positions a window has. None starts in the padding at the end.
    fn positions(self, extent: u64, kernel: u64, ceil_mode: bool) -> Result<u64> {
        self.check(kernel)?;
        let (padded, span) = (extent + 2 * self.padding, self.span(kernel));
        let Some(room) = (padded + if ceil_mode { self.stride - 1 } else { 0 }).checked_sub(span) else {
            fail!(Shape, "a window that spans {span} does not fit an extent of {padded}, padding included");
        };
        let last = room / self.stride;
        Ok(if ceil_mode && last * self.stride >= extent + self.padding { last } else { last + 1 })
    }
}

impl Windowed {
    pub fn rank(&self) -> usize {
        match self {
            Self::Conv { sides, .. } | Self::ConvTranspose { sides, .. } | Self::Pool { sides, .. } => sides.len(),
            Self::AdaptivePool { size, .. } | Self::Resize { size, .. } => size.len(),
        }
    }

    pub fn name(&self) -> &'static str {
        let names = match self {
            Self::Conv { .. } => CONV,
            Self::ConvTranspose { .. } => CONV_TRANSPOSE,
            Self::Pool { pooling: Pooling::Max, .. } => MAX_POOL,
            Self::Pool { pooling: Pooling::Average, .. } => AVG_POOL,
            Self::AdaptivePool { pooling: Pooling::Max, .. } => ADAPTIVE_MAX,
            Self::AdaptivePool { pooling: Pooling::Average, .. } => ADAPTIVE_AVG,
            Self::Resize { .. } => return "resize",
        };
        names[self.rank().clamp(1, 3) - 1]
    }

    pub fn is_product(&self) -> bool {
        matches!(self, Self::Conv { .. } | Self::ConvTranspose { .. })
    }

    /// Whether each result is one of the input's elements.
    pub fn selects(&self) -> bool {
        matches!(
            self,
            Self::Pool { pooling: Pooling::Max, .. }
                | Self::AdaptivePool { pooling: Pooling::Max, .. }
                | Self::Resize { interpolation: Interpolation::Nearest, .. }
        )
    }

    pub(crate) fn shape(&self, shapes: &[&[u64]]) -> Result<Vec<u64>> {
        let (x, rank, name) = (shapes[0], self.rank(), self.name());
        if !(1..=3).contains(&rank) {
            fail!(Shape, "{name} works on one to three axes, and is given {rank}");
        }
        if !(rank + 1..=rank + 2).contains(&x.len()) {
            let spatial = ["D", "H", "W"][3 - rank..].join(", ");
            fail!(Shape, "{name} needs an input of [N, C, {spatial}] or [C, {spatial}], and has {x:?}");
        }
        let (front, extents) = x.split_at(x.len() - rank);
        if !self.is_product() && extents.contains(&0) {
            fail!(Shape, "{name} is not defined on {x:?}, of which a spatial extent is 0");
        }
        let (shape, terms) = match self {
            Self::Conv { sides, groups } | Self::ConvTranspose { sides, groups, .. } => {
                let (w, mut front) = (shapes[1], front.to_vec());
                let last = front.len() - 1;
                front[last] = self.filters(front[last], *groups, shapes)?;
                let along = |at: usize| self.convolved(extents[at], w[2 + at], sides[at], at);
                front.extend((0..rank).map(along).collect::<Result<Vec<_>>>()?);
                (front, if matches!(self, Self::Conv { .. }) { w[1..].to_vec() } else { self.gathered(w, sides) })
            }
            Self::Pool { kernel, sides, ceil_mode, .. } => {
                let along = |at: usize| sides[at].positions(extents[at], kernel[at], *ceil_mode);
                let positions = (0..rank).map(along).collect::<Result<Vec<_>>>()?;
                if sides.iter().zip(kernel).any(|(side, kernel)| side.padding > kernel / 2) {
                    let padding = Vec::from_iter(sides.iter().map(|side| side.padding));
                    fail!(Shape, "the padding {padding:?} must be at most half of the kernel {kernel:?}");
                }
                ([front, &positions].concat(), kernel.clone())
            }
            Self::AdaptivePool { size, .. } | Self::Resize { size, .. } => {
                if size.iter().chain(extents).any(|extent| !(1..=limits::WINDOW).contains(extent)) {
                    fail!(Shape, "{name} needs extents of 1 to {}, and has {extents:?} and {size:?}", limits::WINDOW);
                }
                ([front, size].concat(), Vec::new())
            }
        };
        check_shape(&shape)?;
        check_steps(&shape, &terms)?;
        if let Self::Conv { sides, .. } | Self::Pool { sides, .. } = self {
            let padded = extents.iter().zip(sides).map(|(extent, side)| extent + 2 * side.padding);
            check_shape(&Vec::from_iter(front.iter().copied().chain(padded)))?;
        }
        Ok(shape)
    }

    /// A bound on the terms of each element of a transposed convolution.
    fn gathered(&self, w: &[u64], sides: &[Side]) -> Vec<u64> {
        [w[0]].into_iter().chain(sides.iter().zip(&w[2..]).map(|(side, &kernel)| side.span(kernel))).collect()
    }

    /// The channels of a convolution's result.
    fn filters(&self, channels: u64, groups: u64, shapes: &[&[u64]]) -> Result<u64> {
        let (w, is_transposed) = (shapes[1], matches!(self, Self::ConvTranspose { .. }));
        if w.len() != self.rank() + 2 {
            let front = if is_transposed { "in, out / groups" } else { "out, in / groups" };
            let kernel = ["depth", "height", "width"][3 - self.rank()..].join(", ");
            fail!(Shape, "{} needs weights of [{front}, {kernel}], and has {w:?}", self.name());
        }
        let grouped = w[1].saturating_mul(groups);
        let (taken, filters) = if is_transposed { (w[0], grouped) } else { (grouped, w[0]) };
        if groups == 0 || !w[0].is_multiple_of(groups) || taken != channels {
            fail!(Shape, "weights of {w:?} in {groups} group(s) do not fit an input of {channels} channels");
        }
        if let Some(bias) = shapes.get(2).filter(|bias| **bias != [filters]) {
            fail!(Shape, "the bias must have shape [{filters}], and has {bias:?}");
        }
        Ok(filters)
    }

    fn convolved(&self, extent: u64, kernel: u64, side: Side, at: usize) -> Result<u64> {
        let Self::ConvTranspose { output_padding, .. } = self else { return side.positions(extent, kernel, false) };
        side.check(kernel)?;
        if output_padding[at] >= side.stride.max(side.dilation) {
            fail!(Shape, "the output padding {output_padding:?} must be less than the stride or the dilation");
        }
        let whole = extent.checked_sub(1).map(|gaps| gaps * side.stride + side.span(kernel) + output_padding[at]);
        match whole.and_then(|whole| whole.checked_sub(2 * side.padding)) {
            Some(positions @ 1..) => Ok(positions),
            _ => fail!(Shape, "a padding of {} leaves nothing of an extent of {extent}", side.padding),
        }
    }
}

impl Border {
    pub(crate) fn check(self, shape: &[u64], pads: &[[i64; 2]]) -> Result<()> {
        for (&extent, &[before, after]) in shape.iter().zip(pads) {
            let most = match self {
                Self::Reflect => extent.saturating_sub(1),
                Self::Circular => extent,
                Self::Replicate => extent.saturating_mul(u64::MAX),
            };
            if before.min(after) < 0 || before.max(after) as u64 > most {
                fail!(Shape, "cannot {} [{before}, {after}] from an extent of {extent}", self.verb());
            }
        }
        Ok(())
    }

    fn verb(self) -> &'static str {
        if self == Self::Circular { "wrap" } else { self.name() }
    }
}
