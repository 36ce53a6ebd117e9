//! How wrong the cost model is for one group: a Gaussian process on the logarithm of measured over predicted time.

use crate::group::{Choice, Group};
use rustc_hash::FxHashMap;

/// Standard deviations of the error that all instances share, that a family shares, and that depends on the sizes.
const COMMON: f64 = 0.3;
const OF_FAMILY: f64 = 0.15;
const OF_SIZES: f64 = 0.17;
const NOISE: f64 = 0.012;
/// How much doubling one size loosens the tie between two instances.
const DECAY: f64 = 0.16;
/// An instance that spills registers says little about its neighbours, so errors count only this far above the median.
const OUTLIER: f64 = 0.45;

/// An instance's family, and the logarithm of each size under a number for its name.
#[derive(Clone)]
struct Features {
    family: usize,
    sizes: Vec<f64>,
}

/// An instance, its error's mean and variance, and its row of the covariance's Cholesky factor.
struct Entry {
    features: Features,
    mean: f64,
    variance: f64,
    row: Vec<f64>,
}

pub struct Belief {
    pool: Vec<Choice>,
    /// Those of the pool, then those of the measured instances.
    entries: Vec<Entry>,
    is_taken: Vec<bool>,
}

fn covariance(a: &Features, b: &Features) -> f64 {
    let distance: f64 = a.sizes.iter().zip(&b.sizes).map(|(a, b)| (a - b).abs()).sum();
    let same = f64::from(a.family == b.family);
    COMMON.powi(2) + OF_FAMILY.powi(2) * same + OF_SIZES.powi(2) * (0.4 + 0.6 * same) * (-DECAY * distance).exp()
}

impl Belief {
    /// A belief about the untimed instances in `pool`, given the times of others.
    pub fn new(group: &Group, pool: Vec<Choice>, measured: &[(Choice, f64)]) -> Belief {
        let mut numbers: FxHashMap<&str, usize> = FxHashMap::default();
        for symbol in group.spaces.iter().flat_map(|space| &space.family().symbols) {
            let next = numbers.len();
            numbers.entry(&symbol.name).or_insert(next);
        }
        let entry = |choice: &Choice| {
            let mut sizes = vec![0.0; numbers.len()];
            group.sizes(choice).for_each(|(name, value)| sizes[numbers[name]] = (value as f64).log2());
            let features = Features { family: choice.family, sizes };
            Entry { variance: covariance(&features, &features), features, mean: 0.0, row: Vec::new() }
        };
        let entries = pool.iter().chain(measured.iter().map(|(choice, _)| choice)).map(entry).collect();
        let mut belief = Belief { is_taken: vec![false; pool.len()], pool, entries };

        let errors: Vec<f64> = measured.iter().map(|(choice, us)| (us / choice.predicted_us).ln()).collect();
        let mut sorted = errors.clone();
        sorted.sort_by(f64::total_cmp);
        for (at, error) in errors.iter().enumerate() {
            belief.observe(belief.pool.len() + at, Some(error.min(sorted[sorted.len() / 2] + OUTLIER)));
        }
        belief
    }

    /// Conditions on one entry. Without its error, only the variances shrink.
    fn observe(&mut self, at: usize, error: Option<f64>) {
        let Entry { features, mean, variance, row } = &self.entries[at];
        let (features, row, scale) = (features.clone(), row.clone(), (variance.max(0.0) + NOISE.powi(2)).sqrt());
        let surprise = error.map_or(0.0, |error| (error - mean) / scale);
        for entry in &mut self.entries {
            let explained: f64 = entry.row.iter().zip(&row).map(|(a, b)| a * b).sum();
            let weight = (covariance(&entry.features, &features) - explained) / scale;
            entry.mean += weight * surprise;
            entry.variance -= weight * weight;
            entry.row.push(weight);
        }
    }

    /// The instance that is fastest if `optimism` standard deviations go its way, and its time then.
    pub fn most_promising(&self, optimism: f64) -> Option<(usize, f64)> {
        let hope = |at: usize| {
            let entry = &self.entries[at];
            self.pool[at].predicted_us * (entry.mean - optimism * entry.variance.max(0.0).sqrt()).exp()
        };
        (0..self.pool.len())
            .filter(|&at| !self.is_taken[at])
            .map(|at| (at, hope(at)))
            .min_by(|a, b| a.1.total_cmp(&b.1))
    }

    /// Takes an instance out to be timed, which makes those like it less interesting.
    pub fn take(&mut self, at: usize) -> Choice {
        self.is_taken[at] = true;
        self.observe(at, None);
        self.pool[at].clone()
    }
}
