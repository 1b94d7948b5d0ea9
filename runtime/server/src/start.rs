//! Turns a job into sequences for the generator.

use std::sync::Arc;

use engine::generate::{Placed, Request};
use text::{Constraint, ReplyFormat, ReplyParser, Sampling, Thinking};

use crate::error::{ApiError, Result};
use crate::guide::{Calls, Guide, Pacer, Shape};
use crate::job::{Conversation, Input, Job, JsonFormat, ToolNeed};
use crate::run::{Choice, Ends, Run};
use crate::service::Service;
use crate::visit::Visit;

/// For each token of a prompt that waits or runs: its copies, and its entries among the guesses.
const TOKEN_BYTES: usize = 12;

/// What every choice of a job starts from.
struct Plan {
    prompts: Vec<Vec<u32>>,
    /// Only a chat has any, and it is one prompt.
    images: Vec<Placed>,
    parser: ReplyParser,
    guide: Option<Guide>,
    one_call: bool,
    /// A token that the reply may not have.
    banned: Option<u32>,
}

pub fn start(service: Arc<Service>, mut job: Job, visit: Arc<Visit>) -> Result<Run> {
    visit.go_on()?;
    let plan = match job.input {
        Input::Chat(conversation) => plan_chat(&service, *conversation, job.format, job.grammar, &visit)?,
        Input::Prompts(prompts) => {
            prompts.iter().try_for_each(|prompt| service.check_prompt(prompt))?;
            // Without thinking or tools, this format passes any text through.
            let plain = ReplyFormat::QWEN;
            let shape = Shape {
                thinking: Thinking::Off,
                marks: plain.thought,
                calls: None,
                format: job.format,
                grammar: job.grammar,
            };
            let parser = ReplyParser::new(plain, shape.thinking, None);
            let guide = service.guides.compile(&shape, &parser)?;
            Plan { prompts, images: Vec::new(), parser, guide, one_call: false, banned: None }
        }
    };
    visit.go_on()?;
    Arc::make_mut(&mut job.sampling.logit_bias).extend(plan.banned.map(|token| (token, f32::NEG_INFINITY)));
    let pacer = Pacer::new(job.lengths, plan.guide, &plan.parser, &job.stop_ids, &service.tokenizer);
    let stop_ids: Arc<[u32]> = job.stop_ids.into();
    let (mut requests, mut choices) = (Vec::new(), Vec::new());
    for prompt in &plan.prompts {
        let kept: Option<Arc<[u32]>> = job.keeps_tokens.then(|| without_images(prompt, &plan.images));
        visit.request.hold(prompt.len() * job.choices * TOKEN_BYTES)?;
        for index in 0..job.choices {
            let seed = job.sampling.seed.map(|seed| seed.wrapping_add(index as u64));
            requests.push(Request {
                images: plan.images.clone(),
                ignore_end: job.ignore_end,
                speculate: service.common.options.speculate,
                score_prompt: job.score_prompt,
                reuse: job.reuse,
                constraint: pacer.clone().map(|pacer| Box::new(pacer) as Box<dyn Constraint>),
                ..Request::new(prompt.clone(), Sampling { seed, ..job.sampling.clone() }, job.max_tokens)
            });
            // A prompt is counted once, however many replies it gets.
            let prompt_tokens = if index == 0 { prompt.len() } else { 0 };
            let parser = plan.parser.clone();
            let ends =
                Ends { strings: job.stop.clone(), ids: stop_ids.clone(), lines: job.lines, one_call: plan.one_call };
            choices.push(Choice::new(prompt_tokens, kept.clone(), parser, ends));
        }
    }
    Run::start(service, visit, requests, choices, job.stay)
}

/// A client that is given these tokens may send them back, and no image would come with them.
fn without_images(prompt: &[u32], images: &[Placed]) -> Arc<[u32]> {
    let starts = [0].into_iter().chain(images.iter().map(|image| image.positions.end));
    let ends = images.iter().map(|image| image.positions.start).chain([prompt.len()]);
    starts.zip(ends).flat_map(|(start, end)| &prompt[start..end]).copied().collect()
}

fn plan_chat(
    service: &Service,
    mut conversation: Conversation,
    format: Option<JsonFormat>,
    grammar: Option<String>,
    visit: &Visit,
) -> Result<Plan> {
    let prompt = service.prompt(&mut conversation)?;
    visit.go_on()?;
    let (own, places) = conversation.album.tokens(&prompt, &service.tokenizer, service.generator.status().context)?;
    let mut tokens = std::mem::take(&mut conversation.earlier);
    let repeats_bos = !tokens.is_empty() && own.first().copied() == service.tokenizer.vocabulary().bos;
    tokens.extend(own.iter().skip(repeats_bos.into()));
    let own_start = tokens.len() - own.len();
    service.check_prompt(&tokens)?;
    visit.go_on()?;
    let (template, tool_use) = (service.template.as_ref()?, &conversation.tool_use);
    let is_forced = tool_use.need == ToolNeed::Required || format.is_some() || grammar.is_some();
    if is_forced && prompt.is_continued && prompt.thinking == Thinking::Off {
        return Err(ApiError::invalid(
            "a reply that is already begun cannot be held to a format or a tool; drop the last assistant message",
        ));
    }
    let may_call = tool_use.need != ToolNeed::Forbidden && !tool_use.offered.is_empty();
    let calls = may_call.then(|| Calls { form: template.format().calls, tool_use });
    let shape = Shape { thinking: prompt.thinking, marks: template.format().thought, calls, format, grammar };
    let parser = template.reply_parser(&prompt, service.guides.callable(&shape)?);
    Ok(Plan {
        prompts: vec![tokens],
        guide: service.guides.compile(&shape, &parser)?,
        images: conversation.album.develop(places, own_start, visit)?,
        parser,
        one_call: tool_use.one_call,
        banned: template.call_token().filter(|_| tool_use.need == ToolNeed::Forbidden),
    })
}
