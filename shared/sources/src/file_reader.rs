//! Parses an input file on a blocking thread, and streams its rows in batches.

use std::sync::Arc;

use futures::StreamExt;
use futures::stream::BoxStream;
use paceline_engine::Result;
use paceline_engine::ports::{InputReader, ObjectStore, ReadRequest, RowBatch};
use tokio::sync::mpsc;

use crate::batches::BatchWriter;
use crate::channel::Sender;
use crate::content::Content;
use crate::input::Input;
use crate::{formats, panics};

/// Reads local files and S3 objects.
pub struct FileReader {
    objects: Arc<dyn ObjectStore>,
}

impl FileReader {
    pub fn new(objects: Arc<dyn ObjectStore>) -> Self {
        Self { objects }
    }
}

impl InputReader for FileReader {
    fn read_batches(&self, request: ReadRequest) -> BoxStream<'static, Result<RowBatch>> {
        let (sender, mut receiver) = mpsc::channel(2);
        let objects = self.objects.clone();
        tokio::task::spawn_blocking(move || {
            if let Err(error) = read_input(request, objects, &sender) {
                let _receiver_dropped = sender.blocking_send(Err(error));
            }
        });
        futures::stream::poll_fn(move |context| receiver.poll_recv(context)).boxed()
    }
}

fn read_input(request: ReadRequest, objects: Arc<dyn ObjectStore>, sender: &Sender) -> Result<()> {
    let ReadRequest { input: input_ref, settings, required_columns, position } = request;
    let content = Content::open(&input_ref, objects, sender.clone())?;
    let mut input = Input { name: input_ref.get_name().to_owned(), content, settings, required_columns, position };
    let parsed = panics::catch_parser_panic(|| {
        let format = formats::detect_format(&mut input)?;
        let mut batches = BatchWriter::new(sender.clone(), &input);
        (format.read_rows)(&input, &mut batches)?;
        Ok(batches)
    });
    // An I/O error takes precedence over the parse error that it caused.
    if let Some(error) = input.content.take_read_error() {
        return Err(error);
    }
    parsed.unwrap_or_else(|| Err(input.create_corrupt_error("its structure is invalid")))?.finish()
}
