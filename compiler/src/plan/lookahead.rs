//! Decides whether to fetch or to read experts a layer ahead, by pricing the trials in the profile.

use std::str::FromStr;

use artifact::profile::{Guesser, Trial};

use super::cost::{LAUNCH_SECONDS, UNEVEN_MISSES};
use super::{Lookahead, Placement, Plan, Site};
use crate::pack::count;
use crate::{CompileError, Profile};

/// What looking ahead launches in a layer: two kernels that score, one that ranks, one that swaps, and the gather.
const LAUNCHES: f64 = 5.0;
/// The share of a token's time that `auto` wants to see saved. Less is within the error of the price.
const LEAST_GAIN: f64 = 0.02;

/// Whether to guess what a layer will want.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Predictor {
    /// With the MLP, the router or nothing, whichever gains the most.
    #[default]
    Auto,
    /// With the profile's MLP.
    On,
    /// With the layer's own router, which needs no profile.
    Router,
    Off,
}

impl FromStr for Predictor {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "auto" => Ok(Self::Auto),
            "on" => Ok(Self::On),
            "router" => Ok(Self::Router),
            "off" => Ok(Self::Off),
            _ => Err("give auto, on, router or off".into()),
        }
    }
}

impl Predictor {
    /// Tells the user when what they forced cannot be had.
    pub(crate) fn check(self, profile: Option<&Profile>, plan: &Plan) -> Result<(), CompileError> {
        if self == Self::On && profile.is_none_or(|profile| profile.stored().predictor_tokens == 0) {
            let message = "--predictor on needs a profile that has predictors; make one with `powerinfer profile`, \
                           from several thousand tokens";
            return Err(CompileError::Option(message.into()));
        }
        if matches!(self, Self::On | Self::Router) && plan.lookahead.is_none() {
            tracing::warn!("this plan fetches no experts and reads none from disk, so the predictor has no use");
        }
        Ok(())
    }
}

impl Plan {
    /// Whether a GPU has a cache of a stage's experts that its link refills.
    pub fn adapts(&self, gpu: usize, placement: &Placement) -> bool {
        !placement.at(Site::Cached(gpu)).is_empty() && self.link_share(gpu, placement) > 0.0
    }

    pub fn with_lookahead(self, profile: Option<&Profile>, predictor: Predictor) -> Self {
        let trials = profile.map_or(&[][..], |profile| &profile.stored().trials);
        let best = |only: Option<Guesser>| {
            let ways = trials.chunk_by(|a, b| a.lookahead == b.lookahead).filter_map(|way| way[0].lookahead);
            let ways = ways.filter(|&(guesser, _)| only.is_none_or(|only| only == guesser));
            let priced =
                ways.map(|(guesser, most)| Lookahead { guesser, most }).map(|way| (way, self.gain(trials, way)));
            priced.max_by(|a, b| a.1.total_cmp(&b.1))
        };
        let forced = |guesser| best(Some(guesser)).map_or(Lookahead { guesser, most: 1 }, |(way, _)| way);
        let has_cache = self.stages.iter().any(|stage| stage.gpus.iter().any(|&gpu| self.adapts(gpu, stage)));
        let for_disk = |guesser| Some(Lookahead { guesser, most: 0 });
        let reads_disk = self.tiers.absent_experts > 0.0 && self.disk_bytes() > 0.0;
        let lookahead = match predictor {
            Predictor::Auto if reads_disk => for_disk(best_for_disk(trials, 1.0 - self.tiers.absent_experts)),
            Predictor::On if reads_disk => for_disk(Guesser::Mlp),
            Predictor::Router if reads_disk => for_disk(Guesser::Router),
            _ if !has_cache => None,
            Predictor::Auto => {
                best(None).filter(|&(_, gain)| gain > LEAST_GAIN * self.decode_seconds()).map(|(way, _)| way)
            }
            Predictor::On => Some(forced(Guesser::Mlp)),
            Predictor::Router => Some(forced(Guesser::Router)),
            Predictor::Off => None,
        };
        Self { lookahead, ..self }
    }

    /// The seconds that looking ahead saves for a token.
    fn gain(&self, trials: &[Trial], Lookahead { guesser, most }: Lookahead) -> f64 {
        let saved = |pair: &[Placement]| {
            let (mixer, units, placement) = (pair[0].units, pair[1].units, &pair[1]);
            let gpus = || placement.gpus.iter().copied().filter(|&gpu| self.adapts(gpu, placement));
            let idle_seconds = self.cards[gpus().next()?].seconds(&mixer, mixer.total / placement.gpus.len());
            let link: f64 = gpus().map(|gpu| self.cards[gpu].link_gbps * 1e9).sum();
            let resident = gpus().map(|gpu| count(&placement.at(Site::Gpu(gpu)))).sum::<usize>() as f64;
            let at = |way| interpolated(trials, way, resident / units.total as f64).map(|x| x * units.weight_bytes);
            let ([missed_without, _], [missed, swapped]) = (at(None), at(Some((guesser, most))));
            let spared = UNEVEN_MISSES * (missed_without - missed) / (link + self.host.bytes_per_second());
            Some(spared - (swapped / link - idle_seconds).max(0.0) - LAUNCHES * LAUNCH_SECONDS)
        };
        // The first layer has none before it.
        self.stages.windows(2).skip(1).filter_map(saved).sum()
    }
}

/// The one whose surest guesses leave the fewest misses. Without trials it is the router, which needs no profile.
fn best_for_disk(trials: &[Trial], held: f64) -> Guesser {
    let [mlp, router] =
        [Guesser::Mlp, Guesser::Router].map(|guesser| interpolated(trials, Some((guesser, 2)), held)[0]);
    if mlp < router { Guesser::Mlp } else { Guesser::Router }
}

/// The experts missed and swapped in early with this share resident. With all resident there are none.
fn interpolated(trials: &[Trial], way: Option<(Guesser, usize)>, resident: f64) -> [f64; 2] {
    let points = trials.iter().filter(|trial| trial.lookahead == way);
    let points = points.map(|trial| [trial.resident, trial.missed, trial.swapped].map(f64::from));
    let above = points.clone().find(|point| point[0] >= resident).unwrap_or([1.0, 0.0, 0.0]);
    let below = points.take_while(|point| point[0] < resident).last().unwrap_or(above);
    let share = (resident - below[0]).max(0.0) / (above[0] - below[0]).max(f64::MIN_POSITIVE);
    [1, 2].map(|which| below[which] + (above[which] - below[which]) * share)
}
