//! What laws and families rely on, for all values of their symbols.
//!
//! Each file of `verify/lemmas` has shared definitions, and then claims that start with `; lemma: NAME`.

use crate::obligation::Obligation;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lemma {
    Cover,
    Order,
    Merge,
    Streaming,
    Alignment,
    Ring,
    Scan,
    Algebra,
}

impl Lemma {
    pub const ALL: [Lemma; 8] = [
        Self::Cover,
        Self::Order,
        Self::Merge,
        Self::Streaming,
        Self::Alignment,
        Self::Ring,
        Self::Scan,
        Self::Algebra,
    ];

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    /// The claim in one sentence.
    pub fn summary(self) -> &'static str {
        self.text().lines().next().unwrap_or_default().trim_start_matches("; ")
    }

    fn text(self) -> &'static str {
        match self {
            Self::Cover => include_str!("../lemmas/cover.smt2"),
            Self::Order => include_str!("../lemmas/order.smt2"),
            Self::Merge => include_str!("../lemmas/merge.smt2"),
            Self::Streaming => include_str!("../lemmas/streaming.smt2"),
            Self::Alignment => include_str!("../lemmas/alignment.smt2"),
            Self::Ring => include_str!("../lemmas/ring.smt2"),
            Self::Scan => include_str!("../lemmas/scan.smt2"),
            Self::Algebra => include_str!("../lemmas/algebra.smt2"),
        }
    }

    pub fn obligations(self) -> Vec<Obligation> {
        let mut parts = self.text().split("; lemma: ");
        let shared = parts.next().unwrap_or_default();
        let obligation = |(name, claim): (&str, &str)| Obligation {
            name: format!("lemma {}: {name}", self.name()),
            script: format!("{shared}{claim}"),
        };
        parts.filter_map(|part| part.split_once('\n')).map(obligation).collect()
    }
}
