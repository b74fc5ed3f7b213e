AWSTemplateFormatVersion: "2010-09-09"
Transform: AWS::Serverless-2016-10-31
Description: Paceline, which takes long lists through rate-limited APIs as a chain of Lambda invocations

Parameters:
  Architecture:
    Type: String
    Default: x86_64
    AllowedValues: [x86_64, arm64]
    Description: Give the same value to `sam build` and to `sam deploy`.
  FunctionTimeout:
    Type: Number
    Default: 120
    MinValue: 5
    MaxValue: 900
    Description: Seconds. A step's timeout must fit inside it, and a crash can hold a run up for as long.
  WorkerMemory:
    Type: Number
    Default: 128
    MinValue: 128
    MaxValue: 10240
    Description: MB. CPU comes with it, so raise it for high rates as well as for large replies.
  FileMemory:
    Type: Number
    Default: 1024
    MinValue: 256
    MaxValue: 10240
    Description: MB, for intake and the aggregator, which parse and write whole files.
  ReadBuckets:
    Type: CommaDelimitedList
    Default: ""
    Description: ARNs of further buckets that jobs may list and read, such as arn:aws:s3:::exports.
  WriteBuckets:
    Type: CommaDelimitedList
    Default: ""
    Description: ARNs of buckets that jobs may list, read and write.
  Functions:
    Type: CommaDelimitedList
    Default: ""
    Description: ARNs of the functions that lambda steps may invoke. They may hold wildcards.
  SubnetIds:
    Type: CommaDelimitedList
    Default: ""
    Description: Private subnets to run in, for a database in a VPC. They need a NAT gateway or VPC endpoints.
  SecurityGroupIds:
    Type: CommaDelimitedList
    Default: ""
    Description: The functions' security groups in those subnets.
  AlarmEmail:
    Type: String
    Default: ""
    Description: An address to subscribe to the alarms.
  LogRetentionDays:
    Type: Number
    Default: 30
    AllowedValues: [1, 3, 7, 14, 30, 60, 90, 180, 365, 731, 1827, 3653]

Conditions:
  HasReadBuckets: !Not [!Equals [!Join ["", !Ref ReadBuckets], ""]]
  HasWriteBuckets: !Not [!Equals [!Join ["", !Ref WriteBuckets], ""]]
  HasFunctions: !Not [!Equals [!Join ["", !Ref Functions], ""]]
  IsInVpc: !Not [!Equals [!Join ["", !Ref SubnetIds], ""]]
  HasAlarmEmail: !Not [!Equals [!Ref AlarmEmail, ""]]

Globals:
  Function:
    Runtime: provided.al2023
    Handler: bootstrap
    Architectures: [!Ref Architecture]
    Timeout: !Ref FunctionTimeout
    # Lambda would otherwise cut every chain off after 16 hops. The engine halts a chain that achieves nothing.
    RecursiveLoop: Allow
    LoggingConfig:
      LogGroup: !Ref Logs
    Environment:
      Variables:
        PACELINE_RESOURCES: !GetAtt StackRecord.Value
    VpcConfig: !If
      - IsInVpc
      - { SubnetIds: !Ref SubnetIds, SecurityGroupIds: !Ref SecurityGroupIds }
      - !Ref AWS::NoValue

Resources:
  # Storage. It outlives the stack, and no rule expires a run's data: a paused run may need it at any time.

  InboxBucket:
    Type: AWS::S3::Bucket
    DeletionPolicy: Retain
    UpdateReplacePolicy: Retain
    # S3 sends a test message as it is configured.
    DependsOn: IntakeQueuePolicy
    Properties:
      PublicAccessBlockConfiguration:
        BlockPublicAcls: true
        BlockPublicPolicy: true
        IgnorePublicAcls: true
        RestrictPublicBuckets: true
      BucketEncryption:
        ServerSideEncryptionConfiguration:
          - ServerSideEncryptionByDefault: { SSEAlgorithm: AES256 }
      # A run goes on reading the version that started it, even if the file is overwritten.
      VersioningConfiguration: { Status: Enabled }
      LifecycleConfiguration:
        Rules:
          - Status: Enabled
            ExpiredObjectDeleteMarker: true
            AbortIncompleteMultipartUpload: { DaysAfterInitiation: 7 }
      NotificationConfiguration:
        QueueConfigurations:
          - Event: s3:ObjectCreated:*
            Queue: !GetAtt IntakeQueue.Arn

  InboxBucketPolicy:
    Type: AWS::S3::BucketPolicy
    DeletionPolicy: Retain
    UpdateReplacePolicy: Retain
    Properties:
      Bucket: !Ref InboxBucket
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Sid: TlsOnly
            Effect: Deny
            Principal: "*"
            Action: "s3:*"
            Resource: [!GetAtt InboxBucket.Arn, !Sub "${InboxBucket.Arn}/*"]
            Condition:
              Bool: { "aws:SecureTransport": "false" }

  WorkBucket:
    Type: AWS::S3::Bucket
    DeletionPolicy: Retain
    UpdateReplacePolicy: Retain
    Properties:
      PublicAccessBlockConfiguration:
        BlockPublicAcls: true
        BlockPublicPolicy: true
        IgnorePublicAcls: true
        RestrictPublicBuckets: true
      BucketEncryption:
        ServerSideEncryptionConfiguration:
          - ServerSideEncryptionByDefault: { SSEAlgorithm: AES256 }
      LifecycleConfiguration:
        Rules:
          - Status: Enabled
            Prefix: inputs/
            AbortIncompleteMultipartUpload: { DaysAfterInitiation: 7 }

  WorkBucketPolicy:
    Type: AWS::S3::BucketPolicy
    DeletionPolicy: Retain
    UpdateReplacePolicy: Retain
    Properties:
      Bucket: !Ref WorkBucket
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Sid: TlsOnly
            Effect: Deny
            Principal: "*"
            Action: "s3:*"
            Resource: [!GetAtt WorkBucket.Arn, !Sub "${WorkBucket.Arn}/*"]
            Condition:
              Bool: { "aws:SecureTransport": "false" }

  Table:
    Type: AWS::DynamoDB::Table
    DeletionPolicy: Retain
    UpdateReplacePolicy: Retain
    Properties:
      BillingMode: PAY_PER_REQUEST
      AttributeDefinitions:
        - { AttributeName: pk, AttributeType: S }
        - { AttributeName: sk, AttributeType: S }
      KeySchema:
        - { AttributeName: pk, KeyType: HASH }
        - { AttributeName: sk, KeyType: RANGE }

  # How `--stack NAME` and the functions find the rest.
  StackRecord:
    Type: AWS::SSM::Parameter
    Properties:
      Name: !Sub /paceline/${AWS::StackName}/stack
      Type: String
      Value: !Sub >-
        {"name": "${AWS::StackName}", "inbox_bucket": "${InboxBucket}", "work_bucket": "${WorkBucket}",
        "table": "${Table}", "queues": ["${IntakeQueue}", "${WorkerQueue}", "${AggregatorQueue}"]}

  # Queues. A message returns as soon as its invocation must have ended, so that a crash costs little time.
  # A duplicate does no harm, and the sweep replaces a wake-up that ends among the dead letters.

  IntakeQueue:
    Type: AWS::SQS::Queue
    Properties:
      VisibilityTimeout: !Ref FunctionTimeout
      MessageRetentionPeriod: 1209600
      SqsManagedSseEnabled: true
      RedrivePolicy:
        deadLetterTargetArn: !GetAtt DeadLetters.Arn
        maxReceiveCount: 10

  WorkerQueue:
    Type: AWS::SQS::Queue
    Properties:
      VisibilityTimeout: !Ref FunctionTimeout
      MessageRetentionPeriod: 1209600
      SqsManagedSseEnabled: true
      RedrivePolicy:
        deadLetterTargetArn: !GetAtt DeadLetters.Arn
        maxReceiveCount: 10

  AggregatorQueue:
    Type: AWS::SQS::Queue
    Properties:
      VisibilityTimeout: !Ref FunctionTimeout
      MessageRetentionPeriod: 1209600
      SqsManagedSseEnabled: true
      RedrivePolicy:
        deadLetterTargetArn: !GetAtt DeadLetters.Arn
        maxReceiveCount: 10

  DeadLetters:
    Type: AWS::SQS::Queue
    Properties:
      MessageRetentionPeriod: 1209600
      SqsManagedSseEnabled: true

  # Naming the inbox here would make a cycle. Intake turns away other buckets' events itself.
  IntakeQueuePolicy:
    Type: AWS::SQS::QueuePolicy
    Properties:
      Queues: [!Ref IntakeQueue]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: { Service: s3.amazonaws.com }
            Action: sqs:SendMessage
            Resource: !GetAtt IntakeQueue.Arn
            Condition:
              StringEquals: { "aws:SourceAccount": !Ref "AWS::AccountId" }

  # Functions

  IntakeFunction:
    Type: AWS::Serverless::Function
    Metadata:
      BuildMethod: rust-cargolambda
      BuildProperties: { Binary: intake }
    Properties:
      FunctionName: !Sub ${AWS::StackName}-intake
      Description: Starts runs, reads their inputs, and requeues stalled ones
      CodeUri: ../functions
      MemorySize: !Ref FileMemory
      Role: !GetAtt IntakeRole.Arn
      Events:
        Queue:
          Type: SQS
          Properties:
            Queue: !GetAtt IntakeQueue.Arn
            BatchSize: 1
            FunctionResponseTypes: [ReportBatchItemFailures]
        Sweep:
          Type: Schedule
          Properties:
            Schedule: rate(1 minute)
            Input: '{"task": "sweep"}'
        DropAbandonedParts:
          Type: Schedule
          Properties:
            Schedule: rate(1 day)
            Input: '{"task": "drop_abandoned_parts"}'

  WorkerFunction:
    Type: AWS::Serverless::Function
    Metadata:
      BuildMethod: rust-cargolambda
      BuildProperties: { Binary: worker }
    Properties:
      FunctionName: !Sub ${AWS::StackName}-worker
      Description: Takes one chunk of rows through a job's steps
      CodeUri: ../functions
      MemorySize: !Ref WorkerMemory
      Role: !GetAtt WorkerRole.Arn
      Events:
        Queue:
          Type: SQS
          Properties:
            Queue: !GetAtt WorkerQueue.Arn
            BatchSize: 1
            FunctionResponseTypes: [ReportBatchItemFailures]

  AggregatorFunction:
    Type: AWS::Serverless::Function
    Metadata:
      BuildMethod: rust-cargolambda
      BuildProperties: { Binary: aggregator }
    Properties:
      FunctionName: !Sub ${AWS::StackName}-aggregator
      Description: Writes a run's results, and runs its done and halted steps
      CodeUri: ../functions
      MemorySize: !Ref FileMemory
      Role: !GetAtt AggregatorRole.Arn
      Events:
        Queue:
          Type: SQS
          Properties:
            Queue: !GetAtt AggregatorQueue.Arn
            BatchSize: 1
            FunctionResponseTypes: [ReportBatchItemFailures]

  # Permissions. No function may change a job, a secret or an input.

  # All three compile jobs and run steps, and whichever ends a stage wakes the next.
  CommonPolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: ["logs:CreateLogStream", "logs:PutLogEvents"]
            Resource: !GetAtt Logs.Arn
          - Effect: Allow
            Action: ["dynamodb:GetItem", "dynamodb:PutItem", "dynamodb:Query", "dynamodb:DeleteItem"]
            Resource: !GetAtt Table.Arn
          - Effect: Allow
            Action: sqs:SendMessage
            Resource: [!GetAtt IntakeQueue.Arn, !GetAtt WorkerQueue.Arn, !GetAtt AggregatorQueue.Arn]
          - Effect: Allow
            Action: s3:ListBucket
            Resource: !GetAtt WorkBucket.Arn
          - Effect: Allow
            Action: ["s3:GetObject", "s3:PutObject"]
            Resource: !Sub ${WorkBucket.Arn}/runs/*
          - Effect: Allow
            Action: s3:DeleteObject
            Resource: !Sub ${WorkBucket.Arn}/runs/*/spill/*
          - Effect: Allow
            Action: ssm:GetParameter
            Resource: !Sub arn:${AWS::Partition}:ssm:${AWS::Region}:${AWS::AccountId}:parameter/paceline/${AWS::StackName}/secrets/*
          - Effect: Allow
            Action: ["ssm:GetParameter", "ssm:PutParameter"]
            Resource: !Sub arn:${AWS::Partition}:ssm:${AWS::Region}:${AWS::AccountId}:parameter/paceline/${AWS::StackName}/kept/*
          - !If
            - HasReadBuckets
            - { Effect: Allow, Action: "s3:ListBucket", Resource: !Ref ReadBuckets }
            - !Ref AWS::NoValue
          - !If
            - HasReadBuckets
            - Effect: Allow
              Action: ["s3:GetObject", "s3:GetObjectVersion"]
              # Adds /* to each ARN.
              Resource: !Split [",", !Join ["", [!Join ["/*,", !Ref ReadBuckets], "/*"]]]
            - !Ref AWS::NoValue
          - !If
            - HasWriteBuckets
            - Effect: Allow
              Action: ["s3:GetObject", "s3:PutObject", "s3:AbortMultipartUpload"]
              Resource: !Split [",", !Join ["", [!Join ["/*,", !Ref WriteBuckets], "/*"]]]
            - !Ref AWS::NoValue
          # `save` checks for an existing object, and without this S3 answers 403 for a missing one.
          - !If
            - HasWriteBuckets
            - { Effect: Allow, Action: "s3:ListBucket", Resource: !Ref WriteBuckets }
            - !Ref AWS::NoValue
          - !If
            - HasFunctions
            - { Effect: Allow, Action: "lambda:InvokeFunction", Resource: !Ref Functions }
            - !Ref AWS::NoValue
          # Lambda manages a function's network interfaces under the function's role, and asks for these on "*".
          - !If
            - IsInVpc
            - Effect: Allow
              Action:
                - ec2:CreateNetworkInterface
                - ec2:DescribeNetworkInterfaces
                - ec2:DescribeSubnets
                - ec2:DeleteNetworkInterface
                - ec2:AssignPrivateIpAddresses
                - ec2:UnassignPrivateIpAddresses
              Resource: "*"
            - !Ref AWS::NoValue

  IntakeRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - { Effect: Allow, Principal: { Service: lambda.amazonaws.com }, Action: "sts:AssumeRole" }
      ManagedPolicyArns:
        - !Ref CommonPolicy
      Policies:
        - PolicyName: intake
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: ["sqs:ReceiveMessage", "sqs:DeleteMessage", "sqs:GetQueueAttributes"]
                Resource: !GetAtt IntakeQueue.Arn
              - Effect: Allow
                Action: s3:ListBucket
                Resource: !GetAtt InboxBucket.Arn
              - Effect: Allow
                Action: ["s3:GetObject", "s3:GetObjectVersion"]
                Resource:
                  - !Sub ${InboxBucket.Arn}/*
                  - !Sub ${WorkBucket.Arn}/inputs/*
                  - !Sub ${WorkBucket.Arn}/jobs/*
              - Effect: Allow
                Action: s3:ListBucketMultipartUploads
                Resource: !GetAtt WorkBucket.Arn
              - Effect: Allow
                Action: s3:AbortMultipartUpload
                Resource: !Sub ${WorkBucket.Arn}/runs/*

  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - { Effect: Allow, Principal: { Service: lambda.amazonaws.com }, Action: "sts:AssumeRole" }
      ManagedPolicyArns:
        - !Ref CommonPolicy
      Policies:
        - PolicyName: worker
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: ["sqs:ReceiveMessage", "sqs:DeleteMessage", "sqs:GetQueueAttributes"]
                Resource: !GetAtt WorkerQueue.Arn
              - Effect: Allow
                Action: ["s3:GetObject", "s3:PutObject"]
                Resource: !Sub ${WorkBucket.Arn}/memory/*

  AggregatorRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - { Effect: Allow, Principal: { Service: lambda.amazonaws.com }, Action: "sts:AssumeRole" }
      ManagedPolicyArns:
        - !Ref CommonPolicy
      Policies:
        - PolicyName: aggregator
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: ["sqs:ReceiveMessage", "sqs:DeleteMessage", "sqs:GetQueueAttributes"]
                Resource: !GetAtt AggregatorQueue.Arn

  # Logs and alarms

  Logs:
    Type: AWS::Logs::LogGroup
    Properties:
      LogGroupName: !Sub /paceline/${AWS::StackName}
      RetentionInDays: !Ref LogRetentionDays

  AlarmTopic:
    Type: AWS::SNS::Topic

  AlarmSubscription:
    Type: AWS::SNS::Subscription
    Condition: HasAlarmEmail
    Properties:
      TopicArn: !Ref AlarmTopic
      Protocol: email
      Endpoint: !Ref AlarmEmail

  DeadLettersAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: A message failed ten times. The logs say why. Mend that, then redrive the queue.
      Namespace: AWS/SQS
      MetricName: ApproximateNumberOfMessagesVisible
      Dimensions:
        - { Name: QueueName, Value: !GetAtt DeadLetters.QueueName }
      Statistic: Maximum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref AlarmTopic]

  HaltedAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: A run has halted. `paceline status` says why, and `paceline resume` goes on.
      Namespace: Paceline
      MetricName: RunsHalted
      Dimensions:
        - { Name: Stack, Value: !Ref "AWS::StackName" }
      Statistic: Sum
      Period: 60
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref AlarmTopic]

  RefusedAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: An upload or a scheduled start was refused. `paceline list` says why.
      Namespace: Paceline
      MetricName: RunsRefused
      Dimensions:
        - { Name: Stack, Value: !Ref "AWS::StackName" }
      Statistic: Sum
      Period: 60
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref AlarmTopic]

  StalledAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: A run is not moving, or the sweep is not running. The logs say why.
      Namespace: Paceline
      MetricName: RunsStalled
      Dimensions:
        - { Name: Stack, Value: !Ref "AWS::StackName" }
      Statistic: Maximum
      Period: 300
      EvaluationPeriods: 2
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: breaching
      AlarmActions: [!Ref AlarmTopic]

Outputs:
  InboxBucket:
    Description: An upload to JOB/FILE here starts that job.
    Value: !Ref InboxBucket
  WorkBucket:
    Description: Results are under runs/RUN/out/.
    Value: !Ref WorkBucket
  Table:
    Value: !Ref Table
  DeadLetters:
    Value: !Ref DeadLetters
  AlarmTopic:
    Value: !Ref AlarmTopic
