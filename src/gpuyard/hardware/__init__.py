"""Facts about instance types, images, regions, prices, SageMaker and Lustre."""
