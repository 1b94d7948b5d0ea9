//! Predicts how a model would run on a target, from its graph alone.

use artifact::{Contents, Home};
use models::graph::Graph;

use crate::pack::count;
use crate::plan::{self, Placement, Site};
use crate::stages::Staged;
use crate::{CompileError, Options, PREFILL_ROWS, Predictor, Target, driver, encoders, summary};

/// Every figure is of a plan, and none is measured.
#[derive(Clone, Copy, Debug)]
pub struct Forecast {
    /// Tokens of cache that the plan leaves room for.
    pub context: usize,
    /// On all the cards together.
    pub gpu_bytes: u64,
    /// What stays in RAM.
    pub host_bytes: u64,
    /// What decoding a token reads from disk, apart from rows of tables.
    pub disk_bytes_per_token: u64,
    /// The share of the layers' weights that is resident on the GPUs.
    pub gpu_share: f64,
    /// Whether all the layers and the output are.
    pub is_all_on_gpus: bool,
    pub decode_tps: f64,
    pub prefill_tps: f64,
}

impl Target {
    /// Fails as compiling would. A KL budget and a predictor are left out, since both need a profile of the weights.
    pub fn forecast(&self, graph: &Graph, options: &Options) -> Result<Forecast, CompileError> {
        let options = Options { max_kl: None, predictor: Predictor::Off, ..options.clone() };
        let staged = Staged::new(graph)?;
        if !graph.task.is_generating() {
            return self.forecast_encoder(&staged, &options);
        }
        let (plan, lowered) = driver::choose(&staged, None, self, &options)?;
        let program = &lowered.program;
        artifact::check(program).map_err(|error| CompileError::Unsupported(error.to_string()))?;

        let is_resident = |part: &&plan::Part| matches!(part.site, Site::Gpu(_));
        let mut resident_bytes = 0.0;
        let mut all_bytes = 0.0;
        for placement @ Placement { units, .. } in plan.body() {
            let resident: usize = placement.parts.iter().filter(is_resident).map(|part| count(&part.units)).sum();
            resident_bytes += units.weights(resident.min(units.total));
            all_bytes += units.weights(units.total);
        }
        let mut parts = plan.stages.iter().flat_map(|placement| &placement.parts);
        let context = plan.capacity.tokens().min(graph.max_context);
        Ok(Forecast {
            context,
            gpu_bytes: (0..plan.cards.len()).map(|gpu| program.gpu_bytes(gpu, plan.capacity)).sum(),
            host_bytes: summary::in_ram_and_on_disk(&plan, program)[0],
            disk_bytes_per_token: plan.disk_bytes_per_token() as u64,
            gpu_share: resident_bytes / f64::max(all_bytes, 1.0),
            is_all_on_gpus: parts.all(|part| is_resident(&part) || part.units.is_empty()),
            decode_tps: 1.0 / plan.decode_seconds(),
            prefill_tps: plan.prefill_tps(PREFILL_ROWS.min(context)),
        })
    }

    /// It predicts no speeds.
    fn forecast_encoder(&self, staged: &Staged<'_>, options: &Options) -> Result<Forecast, CompileError> {
        let (plan, lowered, encoder) = encoders::choose(staged, self, options)?;
        let (program, all) =
            (encoders::housed(&lowered.program, Some(&encoder))?, encoder.segment_bytes.iter().sum::<u64>());
        let resident = program.buffers_at(Home::Gpu(0)).map(|id| program.buffer(id));
        let resident: u64 =
            resident.filter(|buffer| buffer.contents == Contents::Section).map(|buffer| buffer.len_bytes).sum();
        Ok(Forecast {
            context: program.max_context,
            gpu_bytes: (0..plan.cards.len()).map(|gpu| program.gpu_bytes(gpu, plan.capacity)).sum(),
            host_bytes: program.host_bytes(plan.capacity) + program.mapped_bytes(),
            disk_bytes_per_token: 0,
            gpu_share: resident as f64 / all.max(1) as f64,
            is_all_on_gpus: all > 0 && resident >= all,
            decode_tps: 0.0,
            prefill_tps: 0.0,
        })
    }
}
